// The subject form's fields: a domain and a list of entries.

import { button, byId, fill, html } from "./dom.js";

/** @typedef {{key: string, value: string}} Entry */
/** @typedef {{domain: string, entries: Entry[]}} Subject */

const domain = byId("domain", HTMLInputElement);
const list = byId("entries", HTMLElement);
const add = byId("add-entry", HTMLButtonElement);

/** @param {Entry} entry */
function entryRow({ key, value }) {
  const field = (/** @type {string} */ name, /** @type {string} */ text) =>
    html("input", {
      name,
      value: text,
      class: "mono",
      placeholder: name,
      "aria-label": `Entry's ${name}`,
      required: name === "key",
      spellcheck: "false",
      autocapitalize: "off",
    });
  const remove = () => {
    row.remove();
    add.focus();
  };
  const row = html(
    "div",
    { class: "entry" },
    field("key", key),
    html("span", { class: "quiet" }, "="),
    field("value", value),
    button("×", remove, { "aria-label": "Remove entry" }),
  );
  return row;
}

add.addEventListener("click", () => {
  list
    .appendChild(entryRow({ key: "", value: "" }))
    .querySelector("input")
    ?.focus();
});

/** @returns {Subject} */
export function readSubject() {
  const entries = [...list.children].map((row) => {
    const [key, value] = row.querySelectorAll("input");
    return { key: key.value, value: value.value };
  });
  return { domain: domain.value, entries };
}

/** @param {Subject} subject */
export function writeSubject(subject) {
  domain.value = subject.domain;
  fill(list, ...subject.entries.map(entryRow));
}

/** Focuses the first empty field, if there is one, and says whether there was. */
export function focusGap() {
  const gap = [...list.querySelectorAll("input")].find((input) => !input.value);
  gap?.focus();
  return gap !== undefined;
}

/** @param {Subject} subject */
export function subjectText({ domain, entries }) {
  return `${domain}: ${entries.map(({ key, value }) => `${key}=${value}`).join(", ")}`;
}

/** @param {Subject} subject */
export function subjectQuery({ domain, entries }) {
  const pairs = entries.flatMap(({ key, value }) => [
    ["key", key],
    ["value", value],
  ]);
  return new URLSearchParams([["domain", domain], ...pairs]);
}
