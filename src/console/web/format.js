// Numbers, times and limits in words.

/** @type {[number, string][]} Seconds in each unit of a window, longest first. */
const UNITS = [
  [31536000, "year"],
  [2592000, "month"],
  [604800, "week"],
  [86400, "day"],
  [3600, "hour"],
  [60, "minute"],
  [1, "second"],
];

/** @param {number} value */
export function count(value) {
  return value.toLocaleString("en-US");
}

/**
 * @param {number} value
 * @param {string} noun
 */
export function plural(value, noun) {
  return `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/** @param {number | undefined} perSecond `undefined` until there are two readings. */
export function rate(perSecond) {
  if (perSecond === undefined) return "–";
  return perSecond > 0 && perSecond < 10 ? perSecond.toFixed(1) : count(Math.round(perSecond));
}

/**
 * At most two units, such as "1 min 5 s". It rounds up, so that whoever waits this long has waited
 * enough.
 * @param {number} ms
 */
export function duration(ms) {
  if (ms > 0 && ms < 1000) return `${ms} ms`;
  if (ms <= 59900) return `${Math.ceil(ms / 100) / 10} s`;
  const step = ms > 86400000 ? 3600 : ms > 3600000 ? 60 : 1;
  const seconds = Math.ceil(ms / 1000 / step) * step;
  const parts = [
    `${Math.floor(seconds / 86400)} d`,
    `${Math.floor(seconds / 3600) % 24} h`,
    `${Math.floor(seconds / 60) % 60} min`,
    `${seconds % 60} s`,
  ];
  const counts = (/** @type {string} */ part) => !part.startsWith("0 ");
  return parts.slice(parts.findIndex(counts)).slice(0, 2).filter(counts).join(" ");
}

/**
 * A stopwatch's reading, such as "1:05" or "0:02.25".
 * @param {number} ms
 */
export function clock(ms) {
  const two = (/** @type {number} */ value) => String(Math.floor(value) % 60).padStart(2, "0");
  const minutes =
    ms < 3600000 ? Math.floor(ms / 60000) : `${Math.floor(ms / 3600000)}:${two(ms / 60000)}`;
  return `${minutes}:${two(ms / 1000)}${String((ms % 1000) / 1000).slice(1)}`;
}

/**
 * In the browser's own time zone.
 * @param {string} date RFC 3339.
 */
export function moment(date) {
  return new Date(date).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
}

/**
 * Such as "5 per 15 minutes" or "5 in flight".
 * @param {{limit: number, window_seconds: ?number}} rate
 */
export function limit({ limit, window_seconds }) {
  if (window_seconds === null) return `${count(limit)} in flight`;
  const [length, unit] = UNITS.find(([length]) => window_seconds % length === 0) ?? [1, "second"];
  const span = window_seconds === length ? unit : plural(window_seconds / length, unit);
  return `${count(limit)} per ${span}`;
}
