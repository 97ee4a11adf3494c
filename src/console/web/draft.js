// The override form's fields. They start from what applies now, so that only what is edited
// changes.

import { byId, fill, html, setText } from "./dom.js";
import { expiryText } from "./terms.js";

/** @import { Override } from "./terms.js" */
/**
 * @typedef {object} RateLimit
 * @property {?string} [name]
 * @property {string} algorithm
 * @property {number} limit
 * @property {?number} burst
 * @property {number} window_seconds
 * @property {boolean} [has_lockout]
 */

const DEFAULT_EXPIRY_SECONDS = 3600;
/** @type {RateLimit} For a subject that has no limit yet. */
const BLANK = { algorithm: "fixed_window", limit: NaN, burst: null, window_seconds: 60 };
/** Starts the value of each choice that changes one named limit. */
const NAMED = "name:";

const [kind, algorithm, expiry] = ["kind", "algorithm", "expiry"].map((id) =>
  byId(`override-${id}`, HTMLSelectElement),
);
const [scale, limit, length, burst, reason] = ["scale", "limit", "window", "burst", "reason"].map(
  (id) => byId(`override-${id}`, HTMLInputElement),
);
const sameExpiry = byId("same-expiry", HTMLOptionElement);

/** @type {RateLimit[]} The rule's own. */
let limits = [];
/** @type {Override | undefined} The subject's own. */
let current;

const chosenName = () =>
  kind.value.startsWith(NAMED) ? kind.value.slice(NAMED.length) : undefined;
const namedLimit = () => limits.find(({ name }) => name && name === chosenName());

/** @param {Override} override */
function kindOf({ limit_name, scale, shadow }) {
  return shadow
    ? "shadow"
    : scale !== undefined
      ? "scale"
      : limit_name
        ? NAMED + limit_name
        : "limit";
}

/**
 * @param {RateLimit[]} ruleLimits
 * @param {Override | undefined} override
 */
export function startDraft(ruleLimits, override) {
  limits = ruleLimits;
  current = override;
  // A rate in place of a concurrent limit or a lockout drops it, as it drops the others of a list.
  const several =
    limits.length > 1 || limits.some((each) => each.has_lockout || each.algorithm === "concurrent");
  const names = new Set([...(several ? limits.map(({ name }) => name) : []), override?.limit_name]);
  // The first choice is the default, and must drop no limit.
  const whole = ["limit", several ? "all its limits, to a single one" : "its limit"];
  const choices = [
    ...(several ? [] : [whole]),
    ...[...names].filter(Boolean).map((name) => [NAMED + name, `only “${name}”`]),
    ["scale", several ? "all its limits, by a factor" : "its limit, by a factor"],
    ...(several ? [whole] : []),
    ["shadow", "to shadow: count, never deny"],
  ];
  fill(kind, ...choices.map(([value, label]) => html("option", { value }, label)));
  if (override) kind.value = kindOf(override);
  sameExpiry.hidden = sameExpiry.disabled = !override?.expires_at;
  setText(sameExpiry, override ? `as now: ${expiryText(override)}` : "");
  expiry.value = override ? (override.expires_at ? "same" : "") : String(DEFAULT_EXPIRY_SECONDS);
  reason.value = override?.reason ?? "";
  scale.valueAsNumber = override?.scale ?? 2;
  showLimit();
}

function showLimit() {
  const rules = namedLimit() ?? limits[0] ?? BLANK;
  const own = current && kindOf(current) === kind.value ? current : undefined;
  limit.valueAsNumber = own?.limit ?? rules.limit;
  length.valueAsNumber = own?.window_seconds ?? rules.window_seconds;
  algorithm.value =
    own?.algorithm ?? (rules.algorithm === "concurrent" ? BLANK.algorithm : rules.algorithm);
  // An override that replaces a limit and gives no burst has none, unless it only blocks.
  burst.valueAsNumber = own?.burst ?? (own?.limit && !own.limit_name ? NaN : (rules.burst ?? NaN));
  showFields();
}

/** A field that is disabled is also hidden, and not checked. */
function showFields() {
  scale.disabled = kind.value !== "scale";
  limit.disabled =
    length.disabled =
    algorithm.disabled =
      kind.value === "scale" || kind.value === "shadow";
  if (namedLimit()?.algorithm === "concurrent") length.disabled = algorithm.disabled = true;
  burst.disabled = algorithm.disabled || algorithm.value !== "token_bucket";
}

/** The fields of `POST /config` that say for how long, and why. */
function circumstances() {
  return {
    expires_at: expiry.value === "same" ? current?.expires_at : undefined,
    expires_in_seconds: Number(expiry.value) || undefined,
    reason: reason.value || undefined,
  };
}

export function readDraft() {
  if (kind.value === "shadow") return { shadow: true, ...circumstances() };
  if (kind.value === "scale") return { scale: scale.valueAsNumber, ...circumstances() };
  // What is left out of a named limit follows the rule.
  const rules = namedLimit();
  const unless = (/** @type {unknown} */ same, /** @type {unknown} */ value) =>
    value === same ? undefined : value;
  return {
    limit_name: chosenName(),
    limit: limit.valueAsNumber,
    window_seconds: length.disabled
      ? undefined
      : unless(rules?.window_seconds, length.valueAsNumber),
    algorithm: algorithm.disabled ? undefined : unless(rules?.algorithm, algorithm.value),
    burst: burst.disabled ? undefined : unless(rules?.burst, burst.valueAsNumber || undefined),
    ...circumstances(),
  };
}

export function readBlock() {
  return { limit: 0, window_seconds: (limits[0] ?? BLANK).window_seconds, ...circumstances() };
}

kind.addEventListener("change", showLimit);
algorithm.addEventListener("change", showFields);
