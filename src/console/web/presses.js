// Buttons that change something, marked `data-once`. One press is one change, whatever the page does meanwhile.

import { onSubmit } from "./dom.js";

const DOUBLE_CLICK_MS = 500;
const DOUBLE_CLICK_PIXELS = 8;

/** @type {MouseEvent | undefined} The last click, if it was on such a button. */
let first;

// The second click of a pair is dropped wherever it lands, since a reply may have moved another button under it.
addEventListener(
  "click",
  (click) => {
    // A click made by a key has no place.
    if (click.detail === 0) return;
    const near =
      first && Math.hypot(click.clientX - first.clientX, click.clientY - first.clientY) < DOUBLE_CLICK_PIXELS;
    if (first && near && click.timeStamp - first.timeStamp < DOUBLE_CLICK_MS) {
      click.preventDefault();
      click.stopPropagation();
    } else {
      first = click.target instanceof Element && click.target.closest("[data-once]") ? click : undefined;
    }
  },
  { capture: true },
);
addEventListener("keydown", () => (first = undefined));

/**
 * Runs `work` when a button is pressed or submits its form, unless the last press is still under way.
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
