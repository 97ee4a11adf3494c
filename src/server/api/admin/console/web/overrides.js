// The list of overrides in force.

import { call } from "./api.js";
import { button, byId, fill, html, setText } from "./dom.js";
import { subjectText } from "./entries.js";
import { count, limit } from "./format.js";

/** @import { Subject } from "./entries.js" */
/**
 * @typedef {object} Terms
 * @property {string} id
 * @property {boolean} values_hashed Then the values are digests, which cannot be looked up.
 * @property {string} algorithm
 * @property {number} limit
 * @property {number} window_seconds
 * @property {?string} expires_at
 */
/** @typedef {Subject & Terms} Override */
/** @typedef {{overrides: Override[], total: number, note?: string, sync_error: ?string}} Listing */

const MAX_LISTED = 100;

/** @returns {Promise<Listing>} */
export function loadOverrides() {
  return call("GET", `/config?page_size=${MAX_LISTED}`);
}

/**
 * @param {Listing} listing
 * @param {(subject: Subject) => void} choose
 * @param {(override: Override) => void} remove
 */
export function drawOverrides({ overrides, total, note, sync_error }, choose, remove) {
  const rows = overrides.map((each) => {
    const name = subjectText(each);
    const expiry = each.expires_at ? `until ${new Date(each.expires_at).toLocaleString()}` : "no expiry";
    return html(
      "li",
      { class: "row padded foot" },
      button(name, () => choose(each), { class: "link grow mono", disabled: each.values_hashed }),
      html("span", {}, `${limit(each)} `, html("span", { class: "hint" }, `${each.algorithm}, ${expiry}`)),
      button("Remove", () => remove(each), { class: "danger", "aria-label": `Remove the override of ${name}` }),
    );
  });
  const warnings = [total > 0 && note, sync_error && `This list may be out of date: ${sync_error}`].filter(Boolean);
  const notes = warnings.map((text) => html("li", { class: "padded foot hint" }, text));
  fill(byId("overrides", HTMLElement), ...rows, ...notes);
  const some = `the first ${count(overrides.length)} of ${count(total)}; look a subject up to see its own`;
  setText(byId("override-count", HTMLElement), total > overrides.length ? some : total ? count(total) : "none");
}
