// One algorithm's timeline: admitted requests above the axis, denied ones below, and what remains behind them.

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

// In pixels.
const [TOP, AXIS, FLOOR, HEIGHT, MARGIN] = [16, 72, 96, 112, 6];
const [MIN_BAR, LABEL_WIDTH] = [4, 20];

/**
 * @param {Timeline} timeline
 * @param {number} width
 */
export function drawTimeline({ from, until, now, window, limit, curve, marks, mostDenied }, width) {
  const x = (/** @type {number} */ at) => MARGIN + ((at - from) / (until - from)) * (width - 2 * MARGIN);
  const y = (/** @type {number} */ amount) => AXIS - (amount / limit) * (AXIS - TOP);
  const chart = svg("svg", { width, height: HEIGHT, "aria-hidden": "true" });

  const steps = (/** @type {[number, number][]} */ points) =>
    points.map(([at, left], index) => (index ? `H${x(at)}V${y(left)}` : `M${x(at)},${y(left)}`)).join("");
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
  const labelled = { admitted: -Infinity, denied: -Infinity };
  for (const mark of marks.filter(({ at }) => at >= from)) {
    const centre = x(mark.at);
    for (const kind of /** @type {const} */ (["admitted", "denied"])) {
      const amount = mark[kind];
      if (amount === 0) continue;
      const up = kind === "admitted";
      const height = Math.max(MIN_BAR, up ? AXIS - y(amount) : (amount / Math.max(mostDenied, limit)) * (FLOOR - AXIS));
      const top = up ? AXIS - height : AXIS + 1;
      const title = svg("title", {}, `${amount} ${kind} at ${clock(mark.at)}`);
      chart.append(
        svg("rect", { class: kind, x: centre - thickness / 2, y: top, width: thickness, height, rx: 1 }, title),
      );
      if (mark.admitted + mark.denied > 1 && centre - labelled[kind] >= LABEL_WIDTH) {
        labelled[kind] = centre;
        const place = up ? { x: centre, y: top - 4, "text-anchor": "middle" } : { x: centre + thickness, y: AXIS + 14 };
        chart.append(svg("text", { class: `amount ${kind}`, ...place }, String(amount)));
      }
    }
  }
  return chart;
}
