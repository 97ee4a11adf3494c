// One algorithm's timeline: admitted requests above the axis, denied ones below, and what remains
// behind them.

import { svg } from "./dom.js";
import { clock } from "./format.js";

/**
 * @typedef {object} Timeline
 * @property {number} from In milliseconds, as are the next three.
 * @property {number} until
 * @property {number} now
 * @property {number} window
 * @property {number} limit
 * @property {[number, number][]} curve Times, with what remains from each on.
 * @property {{at: number, admitted: number, denied: number}[]} marks
 * @property {number} mostDenied In one mark of any algorithm, so that all four share a scale.
 */

/**
 * Neighbouring bars.
 * @typedef {{left: number, right: number, top: number, amount: number, labelled: boolean}} Run
 */

// In pixels.
const TOP = 16;
const AXIS = 72;
const FLOOR = 96;
const HEIGHT = 112;
const MARGIN = 6;
const MIN_BAR = 4;
const DIGIT_WIDTH = 8;

/**
 * @param {Timeline} timeline
 * @param {number} width
 */
export function drawTimeline({ from, until, now, window, limit, curve, marks, mostDenied }, width) {
  const x = (/** @type {number} */ at) =>
    MARGIN + ((at - from) / (until - from)) * (width - 2 * MARGIN);
  const y = (/** @type {number} */ amount) => AXIS - (amount / limit) * (AXIS - TOP);
  const chart = svg("svg", { width, height: HEIGHT, "aria-hidden": "true" });

  const steps = (/** @type {[number, number][]} */ points) =>
    points
      .map(([at, left], index) => (index ? `H${x(at)}V${y(left)}` : `M${x(at)},${y(left)}`))
      .join("");
  const present = curve.findLastIndex(([at]) => at <= now);
  const past = steps(curve.slice(0, present + 1));
  chart.append(
    svg("path", { class: "remaining-area", d: `${past}V${AXIS}H${x(from)}Z` }),
    svg("path", { class: "remaining-line", d: past }),
    svg("path", { class: "remaining-line ahead", d: steps(curve.slice(present)) }),
    svg("path", { class: "axis", d: `M${x(from)},${AXIS}H${x(until)}` }),
  );
  for (let at = from; at <= until; at += window) {
    const anchor = at === from ? "start" : at === until ? "end" : "middle";
    chart.append(
      svg("path", { class: "boundary", d: `M${x(at)},${TOP}V${FLOOR + 3}` }),
      svg("text", { class: "tick", x: x(at), y: HEIGHT - 1, "text-anchor": anchor }, clock(at)),
    );
  }
  chart.append(svg("path", { class: "now", d: `M${x(now)},${TOP}V${FLOOR}` }));

  const thickness = width < 500 ? 3 : 6;
  for (const kind of /** @type {const} */ (["admitted", "denied"])) {
    const up = kind === "admitted";
    const bars = marks
      .filter((mark) => mark.at >= from && mark[kind] > 0)
      .map((mark) => {
        const amount = mark[kind];
        const left = x(mark.at) - thickness / 2;
        const full = up
          ? AXIS - y(amount)
          : (amount / Math.max(mostDenied, limit)) * (FLOOR - AXIS);
        const height = Math.max(MIN_BAR, full);
        const top = up ? AXIS - height : AXIS + 1;
        const title = svg("title", {}, `${amount} ${kind} at ${clock(mark.at)}`);
        chart.append(
          svg("rect", { class: kind, x: left, y: top, width: thickness, height, rx: 1 }, title),
        );
        return {
          left,
          right: left + thickness,
          top,
          amount,
          labelled: mark.admitted + mark.denied > 1,
        };
      });
    for (const { left, right, top, amount } of labelledRuns(bars)) {
      const place = up
        ? { x: (left + right) / 2, y: top - 4, "text-anchor": "middle" }
        : { x: right + 3, y: AXIS + 14 };
      chart.append(svg("text", { class: `amount ${kind}`, ...place }, String(amount)));
    }
  }
  return chart;
}

/**
 * Bars that touch look like one, and labels that would overlap cannot be read. Both are joined, and
 * their label is the sum of all the bars that it spans.
 * @param {Run[]} bars From the left.
 */
function labelledRuns(bars) {
  /** @type {Run[]} */
  const runs = [];
  const joinFrom = (/** @type {number} */ index) => {
    const parts = runs.splice(index);
    const top = Math.min(...parts.map((run) => run.top));
    const amount = parts.reduce((sum, run) => sum + run.amount, 0);
    runs.push({
      left: parts[0].left,
      right: parts[parts.length - 1].right,
      top,
      amount,
      labelled: true,
    });
  };
  for (const bar of bars) {
    const touches = bar.left <= (runs.at(-1)?.right ?? -Infinity) + 1;
    runs.push(bar);
    if (touches) joinFrom(runs.length - 2);
    const before = runs.slice(0, -1).findLastIndex((run) => run.labelled);
    const earlier = runs[before];
    const last = runs[runs.length - 1];
    const crowded =
      earlier && last.right - earlier.right < (String(earlier.amount).length + 1) * DIGIT_WIDTH;
    if (crowded && last.labelled) joinFrom(before);
  }
  return runs.filter((run) => run.labelled);
}
