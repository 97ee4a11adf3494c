// The admin token: asked for when weir wants it, and kept for this tab only. Entering one fires
// `token` on the window.

import { button, html, onSubmit, setText } from "./dom.js";

const KEY = "weir-admin-token";

const reason = html("p", { class: "hint" });
// A header can carry nothing but visible ASCII and spaces.
const input = html("input", {
  id: "token",
  type: "password",
  required: true,
  pattern: "[ -~]+",
  autocomplete: "off",
});
const form = html(
  "form",
  { class: "stack" },
  html("h2", { id: "token-title" }, "Admin token"),
  reason,
  html("label", {}, "Bearer token", input),
  html(
    "div",
    { class: "row end" },
    button("Cancel", () => dialog.close()),
    html("button", { class: "primary" }, "Continue"),
  ),
);
const dialog = html("dialog", { "aria-labelledby": "token-title" }, form);
const reopen = button("Enter token", open, { id: "enter-token", hidden: true });
const leave = button("Sign out", signOut, { id: "sign-out", hidden: !token() });
document.body.append(dialog);
document.querySelector("header .bar")?.append(reopen, leave);

onSubmit(form, () => {
  sessionStorage.setItem(KEY, input.value.trim());
  dialog.close("entered");
});
dialog.addEventListener("close", () => {
  input.value = "";
  reopen.hidden = dialog.returnValue === "entered";
  leave.hidden = !reopen.hidden;
  if (reopen.hidden) dispatchEvent(new Event("token"));
});

/** A reload also clears what the token has shown. */
function signOut() {
  sessionStorage.removeItem(KEY);
  location.reload();
}

function open() {
  setText(
    reason,
    token()
      ? "weir refused that token. Try another."
      : "weir needs its token. It is kept in this tab only.",
  );
  dialog.returnValue = "";
  dialog.showModal();
}

export function token() {
  return sessionStorage.getItem(KEY);
}

/**
 * After a "Cancel" it asks no more, until "Enter token" is pressed.
 * @returns {Promise<boolean>} Whether a token was entered.
 */
export async function askForToken() {
  if (!dialog.open) {
    if (!reopen.hidden) return false;
    open();
  }
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  return dialog.returnValue === "entered";
}
