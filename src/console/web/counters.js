// The counters near their limit. Listing them walks the store, so it is done only when asked for.

import { call, download } from "./api.js";
import { attempt, byId, fill, html, setText } from "./dom.js";
import { count, duration, limit, plural } from "./format.js";
import { onPress } from "./widgets.js";
import { subjectLink } from "./subjects.js";

/** @import { RateLimit } from "./draft.js" */
/** @import { Marks, Subject } from "./subjects.js" */
/** @typedef {Subject & Marks & RateLimit & {used: number, reset_after: number}} Counter */
/** @typedef {{found: Map<string, Counter>, next: ?string, skipped: number}} Search */

/**
 * One press reads pages until it has found this many more counters, or has read this many pages.
 */
const ROWS_AT_ONCE = 100;
const PAGES_AT_ONCE = 10;

const minUsed = byId("min-used", HTMLSelectElement);
const more = byId("more-counters", HTMLButtonElement);

let filters = new URLSearchParams();
/** @type {Search | undefined} */
let search;

const capacity = (/** @type {Counter} */ counter) => counter.burst ?? counter.limit;
const share = (/** @type {Counter} */ counter) => counter.used / capacity(counter);

/** @param {Record<string, string>} rest */
function path(rest) {
  return `/counters?${new URLSearchParams({ ...Object.fromEntries(filters), min_used: minUsed.value, ...rest })}`;
}

/** @param {Search} mine */
async function searchOn(mine) {
  setText(byId("counters-note"), "Searching…");
  const enough = mine.found.size + ROWS_AT_ONCE;
  const succeeded = await attempt(byId("counters-error"), async () => {
    for (
      let pages = 0;
      pages < PAGES_AT_ONCE && mine === search && mine.found.size < enough;
      pages++
    ) {
      const page = await call(
        "GET",
        path({ page_size: String(ROWS_AT_ONCE), ...(mine.next && { after: mine.next }) }),
      );
      // A store may list a counter twice.
      for (const each of /** @type {Counter[]} */ (page.counters)) {
        mine.found.set(
          JSON.stringify([each.domain, each.entries, each.algorithm, each.window_seconds]),
          each,
        );
      }
      mine.next = page.next;
      mine.skipped = mine.skipped + page.skipped;
      if (!mine.next) break;
    }
  });
  if (!succeeded && mine === search && !mine.next) search = undefined;
  show();
}

/** @param {Counter} counter */
function row(counter) {
  const terms = `${counter.name ? `${counter.name}: ` : ""}${limit(counter)}${counter.shared ? ", shared" : ""}`;
  const used = `${count(counter.used)} of ${count(capacity(counter))}`;
  return html(
    "tr",
    {},
    html("th", { scope: "row" }, subjectLink(counter), html("span", { class: "hint" }, terms)),
    html("td", { class: share(counter) >= 1 ? "number denied" : "number" }, used),
    html("td", { class: "number quiet" }, duration(counter.reset_after * 1000)),
  );
}

function show() {
  const counters = [...(search?.found.values() ?? [])].sort((a, b) => share(b) - share(a));
  fill(byId("counters"), ...counters.map(row));
  byId("counters-table").hidden = counters.length === 0;
  const found = plural(counters.length, "counter") + (search?.next ? " so far" : "");
  const skipped = search?.skipped
    ? ` · ${count(search.skipped)} left out, whose limit is not known`
    : "";
  setText(byId("counters-note"), search ? found + skipped : "“List” reads the store's counters.");
  if (!search?.next && document.activeElement === more) byId("counters-note").focus();
  more.hidden = !search?.next;
}

function start() {
  search = { found: new Map(), next: null, skipped: 0 };
  return searchOn(search);
}

/** @param {URLSearchParams} to */
export function filterCounters(to) {
  if (String(to) !== String(filters)) search = undefined;
  filters = to;
  show();
}

minUsed.addEventListener("change", start);
onPress(byId("list-counters", HTMLButtonElement), start);
onPress(more, async () => search && searchOn(search));
onPress(byId("save-counters", HTMLButtonElement), () =>
  attempt(byId("counters-error"), () => download(path({ format: "csv" }), "counters.csv")),
);
