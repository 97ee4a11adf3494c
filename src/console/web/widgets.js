// Controls that stay usable while polls redraw the page: lists that keep the keyboard's focus,
// pagers, buttons marked `data-once`, for which one press is one change, and a confirmation.

import { button, byId, onSubmit, setText } from "./dom.js";

/**
 * Redraws a container. The focus goes back to the element with the same `data-key`, or else to
 * `fallback`.
 * @param {HTMLElement} container
 * @param {HTMLElement} fallback
 * @param {() => void} redraw
 */
export function keepingFocus(container, fallback, redraw) {
  const focused = document.activeElement;
  const inside = focused instanceof HTMLElement && container.contains(focused);
  redraw();
  if (!inside || document.activeElement === focused) return;
  const same = container.querySelector(`[data-key="${CSS.escape(focused.dataset.key ?? "")}"]`);
  (same instanceof HTMLElement ? same : fallback).focus({ preventScroll: true });
}

/**
 * Makes these the children of a container, moving only those that are out of place: a click on a
 * row that was taken out between its press and its release would be lost.
 * @param {HTMLElement} container
 * @param {HTMLElement} fallback For the focus, if its row goes.
 * @param {HTMLElement[]} rows
 */
export function arrange(container, fallback, rows) {
  keepingFocus(container, fallback, () => {
    const wanted = new Set(/** @type {Element[]} */ (rows));
    for (const row of [...container.children]) if (!wanted.has(row)) row.remove();
    for (const [index, row] of rows.entries()) {
      if (container.children[index] !== row)
        container.insertBefore(row, container.children[index] ?? null);
    }
  });
}

/**
 * Adds "Previous" and "Next" to the footer of a card. Turning the page scrolls to the card's top.
 * @param {HTMLElement} footer
 * @param {string} name Their ids end in it.
 * @param {(step: number) => void} turn
 * @returns {(hasPrevious: boolean, hasNext: boolean) => void}
 */
export function pager(footer, name, turn) {
  const buttons = ["Previous", "Next"].map((label, index) => {
    // These use `aria-disabled`, because a `disabled` button would lose the focus.
    const press = () => {
      if (buttons[index].ariaDisabled === "true") return;
      turn(index ? 1 : -1);
      footer.parentElement?.scrollIntoView({ block: "start" });
    };
    return button(label, press, { id: `${label.toLowerCase()}-${name}`, hidden: true });
  });
  footer.append(...buttons);
  return (...usable) => {
    for (const [index, each] of buttons.entries()) {
      each.hidden = !usable.includes(true);
      each.ariaDisabled = String(!usable[index]);
    }
  };
}

const DOUBLE_CLICK_MS = 500;
const DOUBLE_CLICK_PIXELS = 8;

/** @type {MouseEvent | undefined} The last click, if it was on such a button. */
let first;

// The second click of a pair is dropped wherever it lands, since a reply may have moved another
// button under it.
addEventListener(
  "click",
  (click) => {
    // A click made by a key has no position to compare.
    if (click.detail === 0) return;
    const near =
      first &&
      Math.hypot(click.clientX - first.clientX, click.clientY - first.clientY) <
        DOUBLE_CLICK_PIXELS;
    if (first && near && click.timeStamp - first.timeStamp < DOUBLE_CLICK_MS) {
      click.preventDefault();
      click.stopPropagation();
    } else {
      first =
        click.target instanceof Element && click.target.closest("[data-once]") ? click : undefined;
    }
  },
  { capture: true },
);
addEventListener("keydown", () => (first = undefined));

/**
 * Runs `work` when a button is pressed or submits its form, unless the last press is still under
 * way.
 * @param {HTMLButtonElement} button
 * @param {() => Promise<unknown>} work
 */
export function onPress(button, work) {
  const press = async () => {
    if (button.ariaBusy) return;
    button.ariaBusy = "true";
    await work().finally(() => (button.ariaBusy = null));
  };
  if (button.type === "submit" && button.form) onSubmit(button.form, press);
  else button.addEventListener("click", press);
}

/**
 * Asks before a change that touches much. The focus starts on “Cancel”.
 * @param {string} text What the change will do.
 * @param {string} action The label of the button that makes it.
 */
export async function confirmed(text, action) {
  const dialog = byId("confirm", HTMLDialogElement);
  setText(byId("confirm-text"), text);
  setText(byId("confirm-yes"), action);
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  return dialog.returnValue === "yes";
}
