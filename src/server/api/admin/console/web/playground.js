// The playground. It keeps the list of requests; weir replays the list and makes every decision.

import { call, latestOnly } from "./api.js";
import { attempt, button, byId, figure, fill, html, onSubmit, setText } from "./dom.js";
import { clock, count, duration } from "./format.js";
import { SCENARIO_QUOTA, SCENARIOS } from "./scenarios.js";
import { drawTimeline } from "./timeline.js";

/** @import { Arrival, Scenario } from "./scenarios.js" */
/** @typedef {{limit: number, window_seconds: number, events: Arrival[], now_ms: number}} Script */
/**
 * @typedef {object} Lane
 * @property {string} algorithm
 * @property {number[]} admitted For each of the script's events.
 * @property {number} peak
 * @property {[number, number][]} curve
 * @property {number} remaining
 * @property {number} retry_ms
 * @property {number} reset_ms
 */
/** @typedef {{script: Script, from_ms: number, until_ms: number, lanes: Lane[]}} Replay */

/** @type {Record<string, string>} */
const SUMMARIES = {
  fixed_window: "One count, cleared at each boundary.",
  sliding_log: "Remembers each request. Exact.",
  sliding_counter: "Two counts; the older one fades.",
  token_bucket: "Starts full and refills steadily.",
};

/** @type {Record<string, number[]>} The steps of time on offer, in milliseconds, by the window's seconds. */
const STEPS = { 1: [50, 250, 1000], 10: [500, 2000, 10000], 60: [1000, 10000, 60000], 3600: [60000, 600000, 3600000] };

const form = byId("play-form", HTMLFormElement);
const limitInput = byId("play-limit", HTMLInputElement);
const windowInput = byId("play-window", HTMLSelectElement);
const lanes = byId("lanes", HTMLElement);

/** @type {Arrival[]} */
let events = [];
let now = 0;
/** @type {Replay | undefined} */
let shown;

const replay = latestOnly(
  async () => {
    const script = { limit: limitInput.valueAsNumber, window_seconds: Number(windowInput.value), events, now_ms: now };
    return /** @type {Replay} */ ({ script, ...(await call("POST", "/console/playground", script)) });
  },
  (result) => {
    shown = result;
    draw();
  },
);

/** @param {Scenario} [scenario] What is on show, unless the user has changed anything. */
function update(scenario) {
  scenarioButtons.forEach((each, index) => each.setAttribute("aria-pressed", String(SCENARIOS[index] === scenario)));
  const invitation = "Send requests and move time forward. A new limit replays the same requests.";
  setText(byId("play-note", HTMLElement), scenario?.note ?? invitation);
  stepButtons.forEach((each, index) => setText(each, `+${duration(STEPS[windowInput.value][index])}`));
  if (form.reportValidity()) attempt(byId("play-error", HTMLElement), replay);
}

/** @param {number} amount */
function sendRequests(amount) {
  const together = events.find((event) => event.at_ms === now)?.count ?? 0;
  events = [...events.filter((event) => event.at_ms < now), { at_ms: now, count: together + amount }];
  update();
}

/** @param {number} step */
function wait(step) {
  now += STEPS[windowInput.value][step];
  update();
}

/** @param {Scenario} [scenario] None starts over. */
function load(scenario) {
  if (scenario) {
    limitInput.valueAsNumber = SCENARIO_QUOTA.limit;
    windowInput.value = String(SCENARIO_QUOTA.window_seconds);
  }
  events = scenario?.events ?? [];
  now = events.at(-1)?.at_ms ?? 0;
  update(scenario);
}

function draw() {
  if (!shown) return;
  const { script, from_ms: from, until_ms: until } = shown;
  const { limit, now_ms } = script;
  const marksOf = (/** @type {Lane} */ { admitted }) =>
    script.events.map(({ at_ms, count }, index) => ({
      at: at_ms,
      admitted: admitted[index],
      denied: count - admitted[index],
    }));
  const mostDenied = Math.max(0, ...shown.lanes.flatMap(marksOf).map((mark) => mark.denied));
  setText(byId("play-clock", HTMLElement), clock(now_ms));
  fill(lanes, ...shown.lanes.map((lane) => laneView(lane, script)));
  const charts = [...lanes.querySelectorAll(".chart")];
  const width = charts[0].clientWidth;
  const scale = { from, until, now: now_ms, window: script.window_seconds * 1000, limit, mostDenied };
  shown.lanes.forEach((lane, index) => {
    fill(charts[index], drawTimeline({ ...scale, curve: lane.curve, marks: marksOf(lane) }, width));
  });
}

/**
 * @param {Lane} lane
 * @param {Script} script
 */
function laneView(lane, script) {
  const admitted = lane.admitted.reduce((sum, each) => sum + each, 0);
  const denied = script.events.reduce((sum, event) => sum + event.count, 0) - admitted;
  const outlook = lane.retry_ms
    ? `next in ${duration(lane.retry_ms)}`
    : lane.reset_ms > 0 && `all back in ${duration(lane.reset_ms)}`;
  return html(
    "article",
    { class: "lane", id: lane.algorithm },
    html(
      "div",
      {},
      html("h3", {}, lane.algorithm),
      html("p", { class: "hint" }, SUMMARIES[lane.algorithm]),
      html("p", { class: "left" }, html("strong", {}, `${count(lane.remaining)} left`), outlook && ` · ${outlook}`),
    ),
    html("div", { class: "chart" }),
    html(
      "dl",
      { class: "figures" },
      figure("Admitted", count(admitted), "admitted"),
      figure("Denied", count(denied), denied ? "denied" : "quiet"),
      figure("Peak", count(lane.peak), lane.peak > script.limit ? "peak warning" : "peak"),
    ),
  );
}

const scenarioButtons = SCENARIOS.map((scenario) => button(scenario.name, () => load(scenario), { class: "chip" }));
const stepButtons = [0, 1, 2].map((step) => button("", () => wait(step)));
fill(byId("scenarios", HTMLElement), ...scenarioButtons);
fill(byId("play-steps", HTMLElement), ...stepButtons);
byId("send-1", HTMLElement).addEventListener("click", () => sendRequests(1));
byId("send-50", HTMLElement).addEventListener("click", () => sendRequests(50));
byId("play-clear", HTMLElement).addEventListener("click", () => load());
form.addEventListener("change", () => update());
onSubmit(form, update);
addEventListener("resize", draw);

export function showPlayground() {
  if (shown) draw();
  else load(SCENARIOS[0]);
}
