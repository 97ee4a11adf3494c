// Builds elements. Strings only ever become text nodes or attribute values: nothing here parses
// markup.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean | undefined>} Attributes */

const TYPING_MS = 200;

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes `false` and `undefined` leave one out.
 * @param {Child[]} children
 */
function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value !== undefined)
      element.setAttribute(name, value === true ? "" : String(value));
  }
  fill(element, ...children);
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function html(tag, attributes = {}, ...children) {
  return build(document.createElement(tag), attributes, children);
}

/**
 * @param {keyof SVGElementTagNameMap} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function svg(tag, attributes = {}, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * Replaces an element's children.
 * @param {Element} element
 * @param {Child[]} children
 */
export function fill(element, ...children) {
  element.replaceChildren(
    ...children.filter((child) => typeof child === "string" || child instanceof Node),
  );
}

/**
 * Like `fill`, but leaves equal children alone, so that a poll clears no selection. They must have
 * no listeners.
 * @param {Element} element
 * @param {Child[]} children
 */
export function refill(element, ...children) {
  const wanted = /** @type {Element} */ (element.cloneNode());
  fill(wanted, ...children);
  if (!wanted.isEqualNode(element)) fill(element, ...wanted.childNodes);
}

/**
 * Leaves equal text alone, so that a poll does not clear a selection or wake a screen reader.
 * @param {Element} element
 * @param {string} text
 */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/**
 * @template {HTMLElement} [E=HTMLElement]
 * @param {string} id
 * @param {new () => E} [kind] Any HTML element by default.
 */
export function byId(id, kind) {
  const element = document.getElementById(id);
  const wanted = kind ?? HTMLElement;
  if (!(element instanceof wanted)) throw new Error(`the page has no ${wanted.name} #${id}`);
  return /** @type {E} */ (element);
}

/**
 * @param {string} label
 * @param {() => void} action
 * @param {Attributes} attributes
 */
export function button(label, action, attributes = {}) {
  const element = html("button", { type: "button", ...attributes }, label);
  element.addEventListener("click", action);
  return element;
}

/**
 * @param {HTMLFormElement} form
 * @param {() => void} action
 */
export function onSubmit(form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

/**
 * Calls `action` at each pause in the typing, and when the field's form is submitted.
 * @param {HTMLInputElement} input
 * @param {() => void} action
 */
export function onSearch(input, action) {
  if (input.form) onSubmit(input.form, action);
  let timer = 0;
  input.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(action, TYPING_MS);
  });
}

/**
 * A figure under its label, for a `dl`.
 * @param {string} label
 * @param {string} value
 * @param {string} [tone] A class for the value.
 */
export function figure(label, value, tone) {
  return html("div", {}, html("dt", {}, label), html("dd", { class: tone }, value));
}

/**
 * A message from weir, in which backticks mark names.
 * @param {string} text
 * @returns {Child[]}
 */
export function prose(text) {
  return text.split(/`([^`]*)`/).map((part, index) => (index % 2 ? html("code", {}, part) : part));
}

/**
 * Runs `work`, and shows in `alert` why it failed, if it did.
 * @param {Element} alert
 * @param {() => Promise<unknown>} work
 * @returns {Promise<boolean>} Whether it went well.
 */
export async function attempt(alert, work) {
  try {
    await work();
    fill(alert);
    return true;
  } catch (error) {
    refill(alert, ...prose(error instanceof Error ? error.message : String(error)));
    return false;
  }
}
