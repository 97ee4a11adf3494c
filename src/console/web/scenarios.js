// Traffic that tells the algorithms apart. Each note describes what happens at 10 per minute.

/** @typedef {{at_ms: number, count: number}} Arrival Requests that arrive together. */
/** @typedef {{name: string, note: string, events: Arrival[]}} Scenario */

export const SCENARIO_RATE = { limit: 10, window_seconds: 60 };

/**
 * @param {number} second
 * @param {number} count
 */
const burst = (second, count) => ({ at_ms: second * 1000, count });

/**
 * One request every `gap` seconds.
 * @param {number} first
 * @param {number} last
 * @param {number} gap
 */
const steady = (first, last, gap) =>
  Array.from({ length: Math.floor((last - first) / gap) + 1 }, (_, index) => burst(first + index * gap, 1));

/** @type {Scenario[]} */
export const SCENARIOS = [
  {
    name: "Across a boundary",
    note: "Ten requests at 0:53 and ten at 1:07. The fixed window starts afresh between them and admits twice the limit in 14 seconds.",
    events: [burst(53, 10), burst(67, 10)],
  },
  {
    name: "Burst, then a trickle",
    note: "After a burst the client slows to the allowed pace. The token bucket serves it at once; the sliding log makes it sit out a whole minute.",
    events: [burst(20, 25), ...steady(26, 140, 6)],
  },
  {
    name: "Steady overload",
    note: "Twice the allowed rate. The fixed window and the log alternate between all and nothing; the counter and the bucket settle on every other request.",
    events: steady(3, 147, 3),
  },
  {
    name: "The counter's estimate",
    note: "Two bursts more than a minute apart. The sliding counter assumes that the first was spread over its window, so it denies requests that the exact log admits.",
    events: [burst(5, 10), burst(75, 10)],
  },
];
