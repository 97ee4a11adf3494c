// An override in words.

import { html } from "./dom.js";
import { count, limit, moment } from "./format.js";

/** @import { Marks, Subject } from "./subjects.js" */
/**
 * @typedef {object} Terms
 * @property {string} id
 * @property {?string} algorithm
 * @property {?number} limit
 * @property {?number} burst
 * @property {?number} window_seconds
 * @property {string} [limit_name]
 * @property {number} [scale]
 * @property {boolean} [shadow]
 * @property {string} [reason]
 * @property {string} set_at
 * @property {?string} expires_at
 */
/** @typedef {Subject & Marks & Terms} Override */

export const blocks = (/** @type {Override} */ override) =>
  override.limit === 0 || override.scale === 0;

/** @param {Override} override */
export function effectText(override) {
  const { limit: hits, window_seconds, limit_name, burst, scale } = override;
  if (blocks(override)) return "blocked";
  if (hits === null)
    return scale === undefined ? "shadow: counted, never denied" : `all limits × ${scale}`;
  const rate = window_seconds === null ? count(hits) : limit({ limit: hits, window_seconds });
  return `${limit_name ? `“${limit_name}” at ` : ""}${rate}${burst ? `, burst ${count(burst)}` : ""}`;
}

export const expiryText = (/** @type {Override} */ { expires_at }) =>
  expires_at ? `until ${moment(expires_at)}` : "with no expiry";

/** @param {Override} override */
export function termsView(override) {
  const details = [!blocks(override) && override.algorithm, expiryText(override)]
    .filter(Boolean)
    .join(", ");
  return html(
    "p",
    {},
    html("span", { class: blocks(override) && "tag denied" }, effectText(override)),
    " ",
    html("span", { class: "hint" }, details),
    override.reason &&
      html("span", { class: "hint" }, " · ", html("q", {}, html("bdi", {}, override.reason))),
  );
}
