// What a look-up found: a subject's usage, and its way through the rules.

import { figure, html, prose } from "./dom.js";
import { count, duration, limit } from "./format.js";

/**
 * @typedef {object} Usage All null, if no limit applies.
 * @property {?string} algorithm
 * @property {number} limit
 * @property {?number} burst
 * @property {number} window_seconds
 * @property {number} requests_in_window
 * @property {number} remaining
 * @property {number} reset_after
 * @property {boolean} overridden
 * @property {"store" | "local" | "policy"} counted_by
 */
/**
 * @typedef {object} Explanation
 * @property {{entry: string, node: string, place: string}[]} levels
 * @property {?{limits: string[], notes: string[]}} rule
 * @property {?{cause: string}} miss
 */

const CAVEATS = {
  store: undefined,
  local: "The store is down: these are this replica's own counts.",
  policy: "The store is down: nothing is being counted.",
};

/** @param {Usage} usage */
export function usageView(usage) {
  if (!usage.algorithm) return [html("p", { class: "quiet" }, "No limit applies, so nothing is counted.")];
  const capacity = usage.burst ?? usage.limit;
  const tone = usage.remaining === 0 ? "denied" : "admitted";
  const caveat = CAVEATS[usage.counted_by];
  const details = usage.algorithm + (usage.burst ? `, burst ${count(usage.burst)}` : "");
  return [
    html(
      "dl",
      { class: "figures" },
      figure("Remaining", count(usage.remaining), tone),
      figure("Used", count(usage.requests_in_window)),
      figure("All back in", duration(usage.reset_after * 1000)),
    ),
    html("progress", { class: tone, max: capacity, value: usage.requests_in_window, "aria-label": "Used" }),
    html(
      "p",
      {},
      `${limit(usage)} `,
      html("span", { class: "hint" }, `${details} `),
      usage.overridden && html("span", { class: "tag warning" }, "overridden"),
    ),
    caveat && html("p", { class: "warning" }, caveat),
  ];
}

/** @param {Explanation} explanation */
export function explanationView({ levels, rule, miss }) {
  const steps = levels.map(({ entry, node, place }) =>
    html(
      "li",
      {},
      html("code", {}, entry),
      html("span", { class: "quiet" }, "matches"),
      html("code", { class: "value" }, node),
      html("span", { class: "hint" }, place),
    ),
  );
  const lines = [...(rule?.limits.map((text) => `Rule: ${text}`) ?? []), ...(rule?.notes ?? [])];
  return [
    steps.length > 0 && html("ol", { class: "levels" }, ...steps),
    ...lines.map((line) => html("p", {}, ...prose(line))),
    miss && html("p", { class: "warning" }, ...prose(`No rule: ${miss.cause}`)),
  ];
}
