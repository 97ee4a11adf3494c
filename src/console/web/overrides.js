// The list of overrides in force. While a page is on show its rows stay where they are: one that is
// removed is struck out and can be put back, and new ones join at the end.

import { call, latestOnly } from "./api.js";
import { attempt, byId, html, onSearch, refill, setText } from "./dom.js";
import { count } from "./format.js";
import { arrange, onPress, pager } from "./widgets.js";
import { subjectLink, subjectText } from "./subjects.js";
import { blocks, termsView } from "./terms.js";

/** @import { Override } from "./terms.js" */
/**
 * @typedef {object} Listing
 * @property {Override[]} overrides
 * @property {number} total
 * @property {number} [matching]
 * @property {?string} next
 * @property {string} [note]
 * @property {?string} sync_error
 */

const PAGE_SIZE = 100;

const filter = byId("override-filter", HTMLInputElement);
const blocksOnly = byId("blocks-only", HTMLInputElement);
const showPages = pager(byId("override-pages"), "overrides", (step) =>
  turnOverrides(step > 0 && next ? [...cursors, next] : cursors.slice(0, -1)),
);

/** @type {string[]} Where each page starts, from the second to the one on show. */
let cursors = [];
/** @type {?string} */
let next = null;
/** @type {Map<string, Row>} By id, in order. */
let rows = new Map();

class Row {
  #about = html("div");
  #alert = html("p", { class: "notice", role: "alert" });
  #undo = html("button", { type: "button", class: "undo", "data-once": true }, "Undo");
  #remove = html("button", { type: "button", class: "danger", "data-once": true });
  #gone = false;
  element = html(
    "li",
    { class: "padded foot" },
    this.#about,
    this.#undo,
    this.#remove,
    this.#alert,
  );

  /** @param {Override} override */
  constructor(override) {
    this.override = override;
    this.#remove.ariaLabel = `Remove the override of ${subjectText(override)}`;
    this.#undo.ariaLabel = `Put back the override of ${subjectText(override)}`;
    onPress(this.#remove, async () => this.#gone || this.#change(true));
    onPress(this.#undo, () => this.#change(false));
  }

  /** @param {boolean} gone */
  #change(gone) {
    return attempt(this.#alert, async () => {
      this.override = await (gone ? removeOverride(this.override) : restoreOverride(this.override));
      // "Undo" is about to be hidden.
      if (document.activeElement === this.#undo) this.#remove.focus();
      this.show(gone);
      dispatchEvent(new Event("overrides"));
    });
  }

  /** @param {boolean} gone */
  show(gone) {
    this.#gone = gone;
    refill(this.#about, subjectLink(this.override), termsView(this.override));
    this.element.classList.toggle("block", blocks(this.override));
    this.element.classList.toggle("gone", gone);
    this.#remove.ariaDisabled = String(gone);
    setText(this.#remove, gone ? "Removed" : "Remove");
  }
}

/**
 * @param {Override} override
 * @returns {Promise<Override>} It as it was when it was removed.
 */
export const removeOverride = ({ id }) => call("DELETE", `/config?id=${id}`);

/**
 * @param {Override} override
 * @returns {Promise<Override>}
 */
export const restoreOverride = (override) => call("PUT", "/config", override).then(() => override);

const load = latestOnly(() => {
  const query = new URLSearchParams({ page_size: String(PAGE_SIZE), filter: filter.value });
  if (blocksOnly.checked) query.set("blocks", "true");
  for (const cursor of cursors.slice(-1)) query.set("after", cursor);
  return call("GET", `/config?${query}`);
}, show);

/** @param {Listing} listing */
function show({ overrides, total, matching = total, note, sync_error, next: nextCursor }) {
  next = nextCursor;
  for (const override of overrides) {
    const row = rows.get(override.id) ?? new Row(override);
    row.override = override;
    rows.set(override.id, row);
  }
  const listed = new Set(overrides.map(({ id }) => id));
  // A row past the page's end has only been pushed to the next page.
  for (const [id, row] of rows) row.show(!listed.has(id) && (next === null || id < next));
  const elements = [...rows.values()].map((row) => row.element);
  arrange(byId("overrides"), filter, elements);

  const amount = matching < total ? `${count(matching)} of ${count(total)}` : count(total);
  setText(byId("override-count"), total ? amount : "none");
  const page =
    (cursors.length > 0 || next) &&
    `Page ${cursors.length + 1} of ${count(Math.ceil(matching / PAGE_SIZE))}`;
  const notes = [
    page,
    total > 0 && note,
    sync_error && `This list may be out of date: ${sync_error}`,
  ].filter(Boolean);
  setText(byId("overrides-note"), notes.join(" · "));
  byId("override-pages").hidden = notes.length === 0;
  showPages(cursors.length > 0, next !== null);
}

export const refreshOverrides = () => attempt(byId("overrides-error"), load);

/**
 * Shows a page afresh.
 * @param {string[]} to
 */
export function turnOverrides(to = cursors) {
  cursors = to;
  rows = new Map();
  refreshOverrides();
}

onSearch(filter, () => turnOverrides([]));
blocksOnly.addEventListener("change", () => turnOverrides([]));
