// What a look-up found: a subject's usage, its override, and its way through the rules.

import { figure, html, prose } from "./dom.js";
import { count, duration, limit, moment, plural } from "./format.js";
import { subjectLink } from "./subjects.js";
import { termsView } from "./terms.js";

/** @import { RateLimit } from "./draft.js" */
/** @import { Subject } from "./subjects.js" */
/** @import { Override } from "./terms.js" */
/**
 * @typedef {object} Count
 * @property {number} requests_in_window
 * @property {number} remaining
 * @property {boolean} overridden
 * @property {number} reset_after
 * @property {boolean} [locked_out]
 * @property {"store" | "local" | "policy"} counted_by
 */
/** @typedef {{limit: ?number, limits: (RateLimit & Count)[]}} Usage */
/**
 * @typedef {object} Explanation
 * @property {{entry: string, node: string, place: string}[]} levels
 * @property {?{limits: string[], notes: string[]}} rule
 * @property {?{cause: string}} miss
 */
/**
 * @typedef {object} Findings
 * @property {?Subject} counted_as Null for many subjects with counters of their own.
 * @property {Usage | string} [usage] Or why it cannot be read.
 * @property {?Explanation} explanation Null for many subjects.
 * @property {number} rule_count How many rules they reach.
 * @property {RateLimit[]} limits Those of the first rule, before any override.
 * @property {?Override} override The one that applies.
 * @property {boolean} is_own Whether that was set for just these entries.
 */

const CAVEATS = {
  store: undefined,
  local: "The store is down: these are this replica's own counts.",
  policy: "The store is down: nothing is being counted.",
};

/** @param {Findings} findings */
export function usageView({ usage }) {
  if (usage === undefined)
    return [html("p", { class: "quiet" }, "These are many subjects, each with its own counter.")];
  if (typeof usage === "string")
    return [html("p", { class: "warning" }, ...prose(`Its usage is unknown: ${usage}`))];
  if (usage.limit === null)
    return [html("p", { class: "quiet" }, "No limit applies, so nothing is counted.")];
  const caveat = usage.limits.map((each) => CAVEATS[each.counted_by]).find(Boolean);
  return [...usage.limits.map(limitView), caveat && html("p", { class: "warning" }, caveat)];
}

/** @param {RateLimit & Count} counted */
function limitView(counted) {
  const { name, algorithm, burst, overridden, remaining, requests_in_window: used } = counted;
  const terms = html(
    "p",
    {},
    name && html("strong", {}, `${name}: `),
    `${limit(counted)} `,
    html("span", { class: "hint" }, `${algorithm}${burst ? `, burst ${count(burst)}` : ""} `),
    counted.locked_out && html("span", { class: "tag denied" }, "locked out"),
    overridden && html("span", { class: "tag warning" }, "overridden"),
  );
  if (counted.limit === 0) {
    const blocked = html(
      "dl",
      { class: "figures" },
      figure("Every call is denied", "Blocked", "denied"),
    );
    return html("div", { class: "limit stack" }, terms, blocked);
  }
  const capacity = burst ?? counted.limit;
  const tone = remaining === 0 ? "denied" : "admitted";
  const overdrawn =
    `It has used ${count(used)}, which is more than its limit: denied calls may have been counted too, ` +
    "or the limit was lowered. It stays denied until the count falls, or until you reset its counters.";
  return html(
    "div",
    { class: "limit stack" },
    terms,
    html(
      "dl",
      { class: "figures" },
      figure("Remaining", count(remaining), tone),
      figure("Used", count(used)),
      (used > 0 || counted.locked_out) &&
        algorithm !== "concurrent" &&
        figure("All back in", duration(counted.reset_after * 1000)),
    ),
    html("progress", { class: tone, max: capacity, value: used, "aria-label": "Used" }),
    used > capacity && html("p", { class: "notice caution" }, overdrawn),
  );
}

/** @param {Findings} findings */
export function inForceView({ override, is_own }) {
  if (!override) return [];
  return [
    html(
      "h2",
      {},
      "Override in force ",
      html("span", { class: "hint" }, `set ${moment(override.set_at)}`),
    ),
    !is_own && html("p", {}, "It was set for ", subjectLink(override)),
    termsView(override),
  ];
}

/** @param {Findings} findings */
export function explanationView({ explanation, rule_count }) {
  if (!explanation) {
    return [
      html("p", { class: !rule_count && "warning" }, `They reach ${plural(rule_count, "rule")}.`),
    ];
  }
  const { levels, rule, miss } = explanation;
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
