// Overrides in words, and lists of them in which each can be removed and put back.
//
// Every removal and every undo names the revision that it expects, so it never takes away what a
// colleague has set meanwhile.

import { call, latestOnly } from "./api.js";
import { attempt, byId, html, onSearch, refill, setText } from "./dom.js";
import { count, limit, moment } from "./format.js";
import { coversMany, subjectLink, subjectText } from "./subjects.js";
import { arrange, confirmed, onPress, pager } from "./widgets.js";

/** @import { Marks, Subject } from "./subjects.js" */
/**
 * @typedef {object} Terms
 * @property {string} id
 * @property {number} revision
 * @property {?string} algorithm
 * @property {?number} limit
 * @property {?number} burst
 * @property {?number} window_seconds
 * @property {string} [limit_name]
 * @property {number} [scale]
 * @property {number} [add]
 * @property {string} [anchor]
 * @property {boolean} [shadow]
 * @property {boolean} [block]
 * @property {boolean} [everywhere]
 * @property {boolean} [exempt]
 * @property {string} [set]
 * @property {string} [reason]
 * @property {?string} set_by
 * @property {string} set_at
 * @property {?string} expires_at
 * @property {{ends_by: string}} [undated_period]
 * @property {string} [blocked_by]
 * @property {boolean} [limit_gone]
 * @property {boolean} [is_own] In a look-up, whether it was set for just those entries.
 * @property {boolean} [is_hidden] In a look-up, whether others take precedence over it.
 */
/** @typedef {Subject & Marks & Terms} Override */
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
/** An override that vanishes this close to its end has expired. Clocks differ a little. */
const EXPIRY_SLACK_MS = 2000;
const BUTTON_LABELS = { live: "Remove", removed: "Removed", expired: "Expired" };

/** @param {Partial<Terms>} terms */
export function effectText(terms) {
  const { limit: hits, window_seconds, limit_name, burst, scale, add } = terms;
  if (terms.block) return terms.everywhere ? "blocked everywhere" : "blocked";
  const parts = [];
  if (typeof hits === "number") {
    const rate = window_seconds ? limit({ limit: hits, window_seconds }) : count(hits);
    parts.push(limit_name ? `“${limit_name}” at ${rate}` : rate);
  }
  if (burst) parts.push(`burst ${count(burst)}`);
  if (scale !== undefined) parts.push(`the rule's limits × ${scale}`);
  if (add !== undefined)
    parts.push(`top-up of ${count(add)}${limit_name ? ` on “${limit_name}”` : ""}`);
  if (terms.anchor) parts.push(`billing day ${terms.anchor}`);
  if (terms.shadow) parts.push("shadow: counted, never denied");
  if (terms.exempt) parts.push("exempt from wider blocks");
  return parts.join(", ");
}

/** @param {Override} override */
export function expiryText({ expires_at, undated_period }) {
  if (undated_period) return "until its billing period ends";
  return expires_at ? `until ${moment(expires_at)}` : "with no expiry";
}

/**
 * What an override does, until when, who set it and why.
 * @param {Override} override
 */
export function termsView(override) {
  const { block, algorithm, set, set_by, set_at, reason } = override;
  const details = [!block && algorithm, expiryText(override)].filter(Boolean).join(", ");
  const origin = [set && `in the set “${set}”`, set_by && `by ${set_by}`, `on ${moment(set_at)}`];
  return html(
    "p",
    {},
    html("span", { class: block && "tag denied" }, effectText(override)),
    " ",
    html("span", { class: "hint" }, `${details} · set ${origin.filter(Boolean).join(" ")}`),
    reason && html("span", { class: "hint" }, " · ", html("q", {}, html("bdi", {}, reason))),
  );
}

/**
 * Why an override does nothing at present, if so.
 * @param {Override} override
 */
function idleText({ limit_gone, blocked_by, is_hidden }) {
  if (limit_gone) return "its limit is gone from the rules";
  if (blocked_by) return "under a block";
  return is_hidden && "another override takes precedence";
}

/**
 * @param {Override} override
 * @returns {Promise<Override>} It as it was when it was removed.
 */
export function removeOverride({ id, revision }) {
  return call("DELETE", `/config?id=${id}&expected_revision=${revision}`);
}

/**
 * @param {Override} override
 * @param {number} expected_revision That of the override which it replaces, or 0 for none.
 * @returns {Promise<Override>}
 */
export function restoreOverride(override, expected_revision) {
  return call("PUT", "/config", { ...override, expected_revision });
}

/** One override in a list. Changing it fires `overrides` on the window. */
class Row {
  #about = html("div");
  #alert = html("p", { class: "notice", role: "alert" });
  #undo = html("button", { type: "button", class: "undo", "data-once": true }, "Undo");
  #remove = html("button", { type: "button", class: "danger", "data-once": true });
  /** @type {keyof typeof BUTTON_LABELS} */
  #state = "live";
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
    onPress(this.#remove, () => this.#removeIt());
    onPress(this.#undo, () => this.#change(() => restoreOverride(this.override, 0), true));
  }

  async #removeIt() {
    if (this.#state !== "live") return;
    const { override } = this;
    const question = `This removes “${effectText(override)}” for all of ${subjectText(override)}.`;
    if (coversMany(override) && !(await confirmed(question, "Remove"))) return;
    await this.#change(() => removeOverride(override), false);
  }

  /**
   * @param {() => Promise<Override>} request
   * @param {boolean} isListed Whether the override exists afterwards.
   */
  async #change(request, isListed) {
    await attempt(this.#alert, async () => {
      this.override = await request();
      // "Undo" is about to be hidden.
      if (document.activeElement === this.#undo) this.#remove.focus();
      this.show(isListed);
    });
    dispatchEvent(new Event("overrides"));
  }

  /** @param {boolean} isListed */
  show(isListed) {
    const { override } = this;
    if (isListed) {
      this.#state = "live";
    } else if (this.#state === "live") {
      const end = Date.parse(override.expires_at ?? "");
      this.#state = end <= Date.now() + EXPIRY_SLACK_MS ? "expired" : "removed";
    }
    const idle = isListed && idleText(override);
    const note = idle && html("span", { class: "tag warning" }, idle);
    refill(this.#about, subjectLink(override), note && " ", note, termsView(override));
    this.element.classList.toggle("block", Boolean(override.block));
    this.element.classList.toggle("gone", !isListed);
    this.element.classList.toggle("removed", this.#state === "removed");
    const name = `“${effectText(override)}” of ${subjectText(override)}`;
    this.#undo.ariaLabel = `Put back ${name}`;
    this.#remove.ariaLabel = `${BUTTON_LABELS[this.#state]} ${name}`;
    this.#remove.ariaDisabled = String(!isListed);
    setText(this.#remove, BUTTON_LABELS[this.#state]);
  }
}

/** Rows stay where they are. One that ends is struck out, and new ones join at the end. */
export class OverrideList {
  /** @type {Map<string, Row>} By id, in order. */
  #rows = new Map();

  /**
   * @param {HTMLElement} list
   * @param {HTMLElement} fallback Takes the focus if its row goes.
   */
  constructor(list, fallback) {
    this.list = list;
    this.fallback = fallback;
  }

  clear() {
    this.#rows = new Map();
  }

  /**
   * @param {Override[]} overrides
   * @param {?string} [next] Rows with a later id have only been pushed to the next page.
   */
  show(overrides, next) {
    for (const override of overrides) {
      const row = this.#rows.get(override.id) ?? new Row(override);
      row.override = override;
      this.#rows.set(override.id, row);
    }
    const listed = new Set(overrides.map(({ id }) => id));
    for (const [id, row] of this.#rows) row.show(listed.has(id) || (!!next && id > next));
    const elements = [...this.#rows.values()].map((row) => row.element);
    arrange(this.list, this.fallback, elements);
  }
}

// The list of all overrides, at the foot of the Subject view.

const filter = byId("override-filter", HTMLInputElement);
const blocksOnly = byId("blocks-only", HTMLInputElement);
const all = new OverrideList(byId("overrides"), filter);
const showPages = pager(byId("override-pages"), "overrides", (step) =>
  turnOverrides(step > 0 && next ? [...cursors, next] : cursors.slice(0, -1)),
);

/** @type {string[]} Where each page starts, from the second to the one on show. */
let cursors = [];
/** @type {?string} */
let next = null;

const load = latestOnly(() => {
  const query = new URLSearchParams({ page_size: String(PAGE_SIZE), filter: filter.value });
  if (blocksOnly.checked) query.set("blocks", "true");
  for (const cursor of cursors.slice(-1)) query.set("after", cursor);
  return call("GET", `/config?${query}`);
}, show);

/** @param {Listing} listing */
function show({ overrides, total, matching = total, note, sync_error, next: nextCursor }) {
  next = nextCursor;
  all.show(overrides, next);

  const amount = matching < total ? `${count(matching)} of ${count(total)}` : count(total);
  setText(byId("override-count"), total ? amount : "none");
  const pages = count(Math.ceil(matching / PAGE_SIZE));
  const notes = [
    (cursors.length > 0 || next) && `Page ${cursors.length + 1} of ${pages}`,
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
  all.clear();
  refreshOverrides();
}

onSearch(filter, () => turnOverrides([]));
blocksOnly.addEventListener("change", () => turnOverrides([]));
