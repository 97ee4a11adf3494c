// Lists that are redrawn while someone uses them. The keyboard's focus is never dropped.

import { button } from "./dom.js";

/**
 * Redraws a container. The focus goes back to the element with the same `data-key`, or else to `fallback`.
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
 * Makes these the children of a container, moving only those that are out of place: a click on a row that was
 * taken out between its press and its release would be lost.
 * @param {HTMLElement} container
 * @param {HTMLElement} fallback For the focus, if its row goes.
 * @param {HTMLElement[]} rows
 */
export function arrange(container, fallback, rows) {
  keepingFocus(container, fallback, () => {
    const wanted = new Set(/** @type {Element[]} */ (rows));
    for (const row of [...container.children]) if (!wanted.has(row)) row.remove();
    rows.forEach((row, index) => {
      if (container.children[index] !== row) container.insertBefore(row, container.children[index] ?? null);
    });
  });
}

/**
 * Adds "Previous" and "Next" to a footer.
 * @param {HTMLElement} footer
 * @param {string} name Their ids end in it.
 * @param {(step: number) => void} turn
 * @returns {(hasPrevious: boolean, hasNext: boolean) => void}
 */
export function pager(footer, name, turn) {
  const buttons = ["Previous", "Next"].map((label, index) => {
    // A button that is really disabled would lose the focus.
    const press = () => buttons[index].ariaDisabled === "true" || turn(index ? 1 : -1);
    return button(label, press, { id: `${label.toLowerCase()}-${name}`, hidden: true });
  });
  footer.append(...buttons);
  return (...usable) =>
    buttons.forEach((each, index) => {
      each.hidden = !usable.includes(true);
      each.ariaDisabled = String(!usable[index]);
    });
}
