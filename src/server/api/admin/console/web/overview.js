// Polls weir, and shows the rules with their rates, the store's health and the last reload.

import { call, latestOnly } from "./api.js";
import { attempt, byId, fill, html, onSubmit, setText } from "./dom.js";
import { count, duration, plural, rate } from "./format.js";
import { Rates } from "./rates.js";
import { beginSubject } from "./subject.js";
import { treeRows } from "./tree.js";

/** @import { Counts, Rule } from "./tree.js" */
/**
 * @typedef {object} Overview
 * @property {string} version
 * @property {{status: "ok" | "degraded" | "down", nodes: {address: string, up: boolean, error?: string}[]}} store
 * @property {?{age_seconds: number, error: ?string}} reload
 * @property {Counts} counts
 * @property {number} unmatched
 * @property {number} total
 * @property {number} matching
 * @property {number} page From 0.
 * @property {number} pages
 * @property {Rule[]} rules
 */

const POLL_MS = 2000;
const TYPING_MS = 200;
const STORE_TONES = { ok: "admitted", degraded: "warning", down: "denied" };

const element = (/** @type {string} */ id) => byId(id, HTMLElement);
const filter = byId("filter", HTMLInputElement);
const order = byId("order", HTMLSelectElement);
const previous = byId("previous-page", HTMLButtonElement);
const next = byId("next-page", HTMLButtonElement);

const rates = new Rates();
let page = 0;
/** The rules on show, without their counts. The table is rebuilt only when they change, which keeps the focus. */
let layout = "";
/** @type {Map<string, HTMLElement[]>} */
let cells = new Map();

const nameOf = (/** @type {Rule} */ rule) => JSON.stringify([rule.domain, rule.path, rule.place]);
const overLimit = (/** @type {Counts} */ counts) => counts.denied + counts.shadow;

const load = latestOnly(() => {
  const query = new URLSearchParams({ filter: filter.value, order: order.value, page: String(page) });
  return call("GET", `/console/overview?${query}`);
}, show);

async function refresh() {
  await attempt(element("connection"), load);
  document.body.classList.toggle("stale", element("connection").hasChildNodes());
}

/** @param {Overview} overview */
function show(overview) {
  const { allowed, denied, shadow } = overview.counts;
  const totals = Object.entries({ allowed, denied, shadow, unmatched: overview.unmatched });
  const ofRules = overview.rules.flatMap((rule) => [
    /** @type {const} */ ([`allowed ${nameOf(rule)}`, rule.counts.allowed]),
    /** @type {const} */ ([`denied ${nameOf(rule)}`, overLimit(rule.counts)]),
  ]);
  rates.record(new Map([...totals, ...ofRules]));
  for (const [name, total] of totals) {
    showRate(element(`${name}-rate`), name);
    setText(element(`${name}-total`), `${count(total)} in all`);
  }
  showHealth(overview);
  showRules(overview);
}

/**
 * @param {Element} cell
 * @param {string} name
 */
function showRate(cell, name) {
  setText(cell, rate(rates.of(name)));
  cell.classList.toggle("quiet", !rates.of(name));
}

/** @param {Overview} overview */
function showHealth({ version, store, reload, total }) {
  setText(element("version"), version);
  setText(element("store-status"), `Store ${store.status}`);
  element("store-status").className = `status ${STORE_TONES[store.status]}`;
  const down = store.nodes.filter((node) => !node.up);
  const nodes = `${count(store.nodes.length - down.length)} of ${plural(store.nodes.length, "store node")} up`;
  const loaded = reload && !reload.error ? `, loaded ${duration(reload.age_seconds * 1000)} ago` : "";
  setText(element("summary"), `${plural(total, "rule")}${loaded}${store.nodes.length ? ` · ${nodes}` : ""}`);

  element("store-problem").hidden = down.length === 0;
  setText(element("store-errors"), down.map((node) => `${node.address}: ${node.error ?? "down"}`).join("\n"));
  element("reload-problem").hidden = !reload?.error;
  setText(element("reload-age"), duration((reload?.age_seconds ?? 0) * 1000));
  setText(element("reload-error"), reload?.error ?? "");
}

/** @param {Overview} overview */
function showRules({ rules, total, matching, pages, page: shownPage }) {
  const newLayout = JSON.stringify(rules, (key, value) => (key === "counts" ? undefined : value));
  if (newLayout !== layout) {
    layout = newLayout;
    cells = new Map(rules.map((rule) => [nameOf(rule), numberCells(rule)]));
    fill(element("tree"), ...treeRows(rules, (rule) => cells.get(nameOf(rule)) ?? [], choose));
  }
  for (const rule of rules) {
    const [allowed, denied, totals] = cells.get(nameOf(rule)) ?? [];
    showRate(allowed, `allowed ${nameOf(rule)}`);
    showRate(denied, `denied ${nameOf(rule)}`);
    setText(totals, `${count(rule.counts.allowed)} / ${count(overLimit(rule.counts))}`);
  }

  page = shownPage;
  const found = matching === total ? plural(total, "rule") : `${count(matching)} of ${plural(total, "rule")}`;
  setText(element("page"), pages > 1 ? `${found} · page ${count(page + 1)} of ${count(pages)}` : found);
  previous.hidden = next.hidden = pages <= 1;
  previous.disabled = page === 0;
  next.disabled = page + 1 >= pages;
}

/** @param {Rule} rule */
function numberCells(rule) {
  const tones = ["admitted", rule.shadow_mode ? "warning" : "denied", "totals quiet"];
  return tones.map((tone) => html("td", { class: `number ${tone}` }));
}

/** @param {Rule} rule */
function choose({ domain, path }) {
  const entries = path.map(({ key, selector, value }) => ({ key, value: selector === "exact" ? value : "" }));
  beginSubject({ domain, entries });
}

/** @param {number} to */
function turnTo(to) {
  page = Math.max(0, to);
  refresh();
}

let typing = 0;
filter.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => turnTo(0), TYPING_MS);
});
order.addEventListener("change", () => turnTo(0));
onSubmit(byId("rule-form", HTMLFormElement), () => turnTo(0));
previous.addEventListener("click", () => turnTo(page - 1));
next.addEventListener("click", () => turnTo(page + 1));

/** One request at a time, and none while the tab is out of sight. */
export async function poll() {
  if (document.hidden) rates.clear();
  else await refresh();
  setTimeout(poll, POLL_MS);
}
