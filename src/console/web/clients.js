// The clients view: this replica's busiest subjects, and under them the counters near their limit.
// The address holds the domain and the rule that both are narrowed to.

import { call, latestOnly } from "./api.js";
import { filterCounters } from "./counters.js";
import { attempt, byId, html, onSearch, setText } from "./dom.js";
import { count } from "./format.js";
import { arrange } from "./widgets.js";
import { subjectLink } from "./subjects.js";

/** @import { Marks, Subject } from "./subjects.js" */
/** @typedef {Subject & Marks & {rule: ?string, hits: number, denied: number}} Busy */

const domainInput = byId("clients-domain", HTMLInputElement);
const order = byId("top-order", HTMLSelectElement);

/** `domain` and `rule`, as both routes take them. */
let filters = new URLSearchParams();
/** @type {Map<string, HTMLElement>} */
let rows = new Map();

/**
 * @param {?string} domain
 * @param {?string} [rule]
 */
function queryFor(domain, rule) {
  return new URLSearchParams({ ...(domain && { domain }), ...(rule && { rule }) });
}

/** @type {(domain: ?string, rule?: string) => string} */
export const clientsLink = (domain, rule) => `#clients?${queryFor(domain, rule)}`;

/** @param {Busy} busy */
function newRow(busy) {
  const rule = html(
    "span",
    { class: "hint" },
    busy.rule === null ? "no rule" : `rule ${busy.rule}`,
  );
  const numbers = [html("td", { class: "number" }), html("td", { class: "number" })];
  return html("tr", {}, html("th", { scope: "row" }, subjectLink(busy), rule), ...numbers);
}

/** @param {{subjects: Busy[]}} top */
function show({ subjects }) {
  const entries = subjects.map((busy) => {
    const name = JSON.stringify([busy.domain, busy.entries, busy.rule]);
    const row = rows.get(name) ?? newRow(busy);
    const [, hits, denied] = row.children;
    setText(hits, count(busy.hits));
    setText(denied, count(busy.denied));
    denied.className = `number ${busy.denied ? "denied" : "quiet"}`;
    return /** @type {const} */ ([name, row]);
  });
  rows = new Map(entries);
  arrange(byId("top"), order, [...rows.values()]);
  const nobody =
    order.value === "denied" ? "Nobody was denied. “Busiest” shows who called." : "Nobody called.";
  setText(byId("top-note"), subjects.length === 0 ? nobody : "");
}

const load = latestOnly(
  () => call("GET", `/top?${new URLSearchParams([...filters, ["by", order.value]])}`),
  show,
);

export const refreshClients = () => attempt(byId("top-error"), load);

/** @param {URLSearchParams} query */
export function showClients(query) {
  const domain = query.get("domain");
  const rule = query.get("rule");
  filters = queryFor(domain, rule);
  domainInput.value = domain ?? "";
  setText(byId("clients-rule"), rule ? `rule ${rule} ×` : "");
  byId("clients-rule").setAttribute("href", clientsLink(domain));
  filterCounters(filters);
  refreshClients();
}

onSearch(domainInput, () => location.replace(clientsLink(domainInput.value)));
order.addEventListener("change", refreshClients);
