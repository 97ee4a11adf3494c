// The JSON Schemas of an OpenAPI document, as lists of fields.

import { html, prose } from "./dom.js";

/**
 * @typedef {object} Schema
 * @property {string} [$ref]
 * @property {string | string[]} [type]
 * @property {string} [description]
 * @property {Record<string, Schema>} [properties]
 * @property {string[]} [required]
 * @property {Schema} [items]
 * @property {Schema[]} [allOf]
 * @property {Schema[]} [oneOf]
 * @property {unknown[]} [enum]
 * @property {unknown} [default]
 * @property {number} [minimum]
 * @property {number} [maximum]
 * @property {unknown[]} [examples]
 */
/** @typedef {Record<string, Schema>} Named The document's `components.schemas`. */

/** Ends the listing of a schema that contains itself. */
const MAX_DEPTH = 4;

/**
 * One plain schema: references followed, `allOf` merged, and "this or null" as this.
 * @param {Schema} schema
 * @param {Named} named
 * @returns {Schema}
 */
export function resolve({ $ref, allOf = [], oneOf = [], ...own }, named) {
  const referred = $ref ? [named[$ref.slice($ref.lastIndexOf("/") + 1)] ?? {}] : [];
  const parts = [...referred, ...allOf, ...oneOf.filter((each) => each.type !== "null")];
  return [...parts.map((part) => resolve(part, named)), own].reduce((merged, part) => ({
    ...merged,
    ...part,
    properties: { ...merged.properties, ...part.properties },
    required: [...(merged.required ?? []), ...(part.required ?? [])],
  }));
}

/**
 * @param {Schema} schema
 * @param {Named} named
 * @returns {string}
 */
function typeOf(schema, named) {
  const { type = "object", items, enum: choices } = resolve(schema, named);
  if (choices) return choices.filter((each) => each !== null).join(" | ");
  if (items) return `array of ${typeOf(items, named)}`;
  const types = [type].flat();
  return types.filter((each) => each !== "null").join(" or ");
}

/**
 * A value's type, and what else the schema asks of it or assumes.
 * @param {Schema} schema
 * @param {Named} named
 * @param {boolean} required
 */
export function kindOf(schema, named, required) {
  const { default: usual, minimum, maximum } = resolve(schema, named);
  const parts = [
    typeOf(schema, named),
    required && "required",
    // Every unsigned number has a minimum of 0, which goes without saying.
    maximum === undefined ? minimum && `at least ${minimum}` : `from ${minimum ?? 0} to ${maximum}`,
    usual !== undefined && `default ${JSON.stringify(usual)}`,
  ];
  return parts.filter(Boolean).join(", ");
}

/**
 * A list item for a field, a parameter or a header.
 * @param {string} name
 * @param {string} kind
 * @param {string | undefined} description
 * @param {Node | false} [more]
 */
export function member(name, kind, description, more) {
  const text = html("p", {}, ...prose(description ?? ""));
  return html(
    "li",
    {},
    html("code", {}, name),
    " ",
    html("span", { class: "hint" }, kind),
    text,
    more,
  );
}

/**
 * The fields of an object, or of an array's objects; `false` if there are none.
 * @param {Schema} schema
 * @param {Named} named
 * @returns {HTMLElement | false}
 */
export function fieldsView(schema, named, depth = 0) {
  const { properties = {}, required = [] } = resolve(resolve(schema, named).items ?? schema, named);
  const fields = Object.entries(depth < MAX_DEPTH ? properties : {}).map(([name, field]) => {
    const { description, items = {} } = resolve(field, named);
    const about = [description, resolve(items, named).description].filter(Boolean).join(" ");
    return member(
      name,
      kindOf(field, named, required.includes(name)),
      about,
      fieldsView(field, named, depth + 1),
    );
  });
  return fields.length > 0 && html("ul", { class: "members" }, ...fields);
}
