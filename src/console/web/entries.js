// The subject form's fields: a domain and a list of entries.

import { button, byId, fill, html } from "./dom.js";

/** @import { Entry, Subject } from "./subjects.js" */

/** The field of an entry that each choice fills, with its label. */
const RELATIONS = { value: "=", cidr: "in", any: "any" };

const domain = byId("domain", HTMLInputElement);
const list = byId("entries");
const add = byId("add-entry", HTMLButtonElement);

/** @param {Entry} entry */
function entryRow(entry) {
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
  const value = field("value", entry.value ?? entry.cidr ?? "");
  const options = Object.entries(RELATIONS).map(([name, label]) =>
    html("option", { value: name, selected: name in entry }, label),
  );
  const relation = html("select", { "aria-label": "Which values" }, ...options);
  const adapt = () => {
    value.disabled = relation.value === "any";
    value.required = relation.value === "cidr";
    value.placeholder = value.required ? "10.0.0.0/8" : "value";
  };
  relation.addEventListener("change", adapt);
  adapt();
  const remove = () => {
    row.remove();
    add.focus();
  };
  const remover = button("×", remove, { "aria-label": "Remove entry" });
  const row = html("div", { class: "entry" }, field("key", entry.key), relation, value, remover);
  return row;
}

add.addEventListener("click", () => {
  list
    .appendChild(entryRow({ key: "" }))
    .querySelector("input")
    ?.focus();
});

/** @returns {Subject} */
export function readSubject() {
  const entries = [...list.children].map((row) => {
    const [key, value] = row.querySelectorAll("input");
    const relation = row.querySelector("select")?.value ?? "value";
    return { key: key.value, [relation]: relation === "any" || value.value };
  });
  return { domain: domain.value, entries };
}

/** @param {Subject} subject */
export function writeSubject(subject) {
  domain.value = subject.domain;
  fill(list, ...subject.entries.map(entryRow));
}

/** Focuses the first empty field, if there is one. */
export function focusGap() {
  [...list.querySelectorAll("input")].find((input) => !input.value && !input.disabled)?.focus();
}
