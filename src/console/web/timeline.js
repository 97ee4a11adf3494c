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
  let lastTickEnd = -Infinity;
  for (let at = from; at <= until; at += window) {
    chart.append(svg("path", { class: "boundary", d: `M${x(at)},${TOP}V${FLOOR + 3}` }));
    const length = clock(at).length * DIGIT_WIDTH;
    const left = Math.max(0, Math.min(x(at) - length / 2, width - length));
    // A time that would run into the one before it is left out.
    if (left < lastTickEnd) continue;
    lastTickEnd = left + length;
    const place = { x: left + length / 2, y: HEIGHT - 1, "text-anchor": "middle" };
    chart.append(svg("text", { class: "tick", ...place }, clock(at)));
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
 * Bars that touch look like one, so they get one label with their sum. A label that would overlap
 * the one before it is left out.
 * @param {Run[]} bars From the left.
 */
function labelledRuns(bars) {
  /** @type {Run[]} */
  const runs = [];
  for (const bar of bars) {
    const last = runs.at(-1);
    if (last && bar.left <= last.right) {
      last.right = bar.right;
      last.top = Math.min(last.top, bar.top);
      last.amount += bar.amount;
      last.labelled = true;
    } else {
      runs.push({ ...bar });
    }
  }
  /** @type {Run[]} */
  const labelled = [];
  for (const run of runs.filter((each) => each.labelled)) {
    const last = labelled.at(-1);
    const digits = String(Math.max(run.amount, last?.amount ?? 0)).length;
    if (!last || run.right - last.right >= (digits + 1) * DIGIT_WIDTH) labelled.push(run);
  }
  return labelled;
}
