// The Playground view. It keeps the list of requests, and sends the whole list after each change.
// weir replays it through each algorithm and makes every decision.

import { call } from "./api.js";
import { attempt, button, byId, figure, fill, html, onSubmit, setText } from "./dom.js";
import { clock, count, duration } from "./format.js";
import { drawTimeline } from "./timeline.js";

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
/**
 * @typedef {object} Replay
 * @property {Script} script
 * @property {Scenario} [scenario]
 * @property {number} from_ms
 * @property {number} until_ms
 * @property {Lane[]} lanes
 */

/** @typedef {{at_ms: number, count: number}} Arrival Requests that arrive together. */
/** @typedef {{name: string, note: string, events: Arrival[]}} Scenario */

const SCENARIO_RATE = { limit: 10, window_seconds: 60 };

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
  Array.from({ length: Math.floor((last - first) / gap) + 1 }, (_, index) =>
    burst(first + index * gap, 1),
  );

/** @type {Scenario[]} Traffic that tells the algorithms apart, at `SCENARIO_RATE`. */
const SCENARIOS = [
  {
    name: "Across a boundary",
    note:
      "Ten requests at 0:53 and ten at 1:07. The fixed window starts afresh between them " +
      "and admits twice the limit in 14 seconds.",
    events: [burst(53, 10), burst(67, 10)],
  },
  {
    name: "Burst, then a trickle",
    note:
      "After a burst the client slows to the allowed pace. The token bucket serves it at " +
      "once; the sliding log makes it sit out a whole minute.",
    events: [burst(20, 25), ...steady(26, 140, 6)],
  },
  {
    name: "Steady overload",
    note:
      "Twice the allowed rate. The fixed window and the log alternate between all and " +
      "nothing; the counter and the bucket settle on every other request.",
    events: steady(3, 147, 3),
  },
  {
    name: "The counter's estimate",
    note:
      "Two bursts more than a minute apart. The sliding counter assumes that the first was " +
      "spread over its window, so it denies requests that the exact log admits.",
    events: [burst(5, 10), burst(75, 10)],
  },
];

/** @type {Record<string, string>} */
const SUMMARIES = {
  fixed_window: "One count, cleared at each boundary.",
  sliding_log: "Remembers each request. Exact.",
  sliding_counter: "Two counts; the older one fades.",
  token_bucket: "Starts full and refills steadily.",
};

/**
 * The steps of time on offer, in milliseconds, by the window's seconds.
 * @type {Record<string, number[]>}
 */
const STEPS = {
  1: [50, 250, 1000],
  10: [500, 2000, 10000],
  60: [1000, 10000, 60000],
  3600: [60000, 600000, 3600000],
};

const form = byId("play-form", HTMLFormElement);
const limitInput = byId("play-limit", HTMLInputElement);
const windowInput = byId("play-window", HTMLSelectElement);
const lanes = byId("lanes");

/**
 * What weir last accepted. Nothing else is kept, so a click that fails leaves no trace.
 * @type {Replay | undefined}
 */
let shown;
/**
 * Changes that wait for the replay under way.
 * @type {((script: Script) => Script & {scenario?: Scenario})[]}
 */
let waiting = [];
let isReplaying = false;

/**
 * @param {(script: Script) => Partial<Script>} edit
 * @param {Scenario} [scenario] The one that the change puts on show.
 */
function change(edit, scenario) {
  if (!form.reportValidity()) return;
  const rate = { limit: limitInput.valueAsNumber, window_seconds: Number(windowInput.value) };
  waiting.push((script) => ({ ...script, ...rate, ...edit({ ...script, ...rate }), scenario }));
  if (!isReplaying) replayAll();
}

/**
 * The changes that gather during one replay go into the next. If a replay fails, they are dropped
 * with it.
 */
async function replayAll() {
  isReplaying = true;
  const succeeded = await attempt(byId("play-error"), async () => {
    while (waiting.length > 0) {
      /** @type {Script & {scenario?: Scenario}} */
      const start = shown?.script ?? { ...SCENARIO_RATE, events: [], now_ms: 0 };
      const { scenario, ...script } = waiting
        .splice(0)
        .reduce((before, apply) => apply(before), start);
      shown = { script, scenario, ...(await call("POST", "/console/playground", script)) };
      draw();
    }
  });
  isReplaying = false;
  waiting = [];
  if (!succeeded) showRate(shown?.script);
}

/** @param {{limit: number, window_seconds: number}} rate */
function showRate({ limit, window_seconds } = SCENARIO_RATE) {
  limitInput.valueAsNumber = limit;
  windowInput.value = String(window_seconds);
}

/** @param {number} amount */
function sendRequests(amount) {
  change(({ events, now_ms }) => {
    const together = events.find((event) => event.at_ms === now_ms)?.count ?? 0;
    return {
      events: [
        ...events.filter((event) => event.at_ms < now_ms),
        { at_ms: now_ms, count: together + amount },
      ],
    };
  });
}

/** @param {number} step */
function wait(step) {
  change(({ now_ms, window_seconds }) => ({ now_ms: now_ms + STEPS[window_seconds][step] }));
}

/** @param {Scenario} [scenario] None starts over. */
function load(scenario) {
  if (scenario) showRate(SCENARIO_RATE);
  else if (!form.checkValidity()) showRate(shown?.script);
  const events = scenario?.events ?? [];
  change(() => ({ events, now_ms: events.at(-1)?.at_ms ?? 0 }), scenario);
}

function draw() {
  if (!shown) return;
  const { script, scenario, from_ms: from, until_ms: until } = shown;
  for (const [index, each] of scenarioButtons.entries()) {
    each.setAttribute("aria-pressed", String(SCENARIOS[index] === scenario));
  }
  const invitation = "Send requests and move time forward. A new limit replays the same requests.";
  setText(byId("play-note"), scenario?.note ?? invitation);
  for (const [index, each] of stepButtons.entries()) {
    setText(each, `+${duration(STEPS[script.window_seconds][index])}`);
  }
  const { limit, now_ms } = script;
  const marksOf = (/** @type {Lane} */ { admitted }) =>
    script.events.map(({ at_ms, count }, index) => ({
      at: at_ms,
      admitted: admitted[index],
      denied: count - admitted[index],
    }));
  const mostDenied = Math.max(0, ...shown.lanes.flatMap(marksOf).map((mark) => mark.denied));
  setText(byId("play-clock"), clock(now_ms));
  fill(lanes, ...shown.lanes.map((lane) => laneView(lane, script)));
  const charts = [...lanes.querySelectorAll(".chart")];
  const width = charts[0].clientWidth;
  const scale = {
    from,
    until,
    now: now_ms,
    window: script.window_seconds * 1000,
    limit,
    mostDenied,
  };
  for (const [index, lane] of shown.lanes.entries()) {
    fill(charts[index], drawTimeline({ ...scale, curve: lane.curve, marks: marksOf(lane) }, width));
  }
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
      html(
        "p",
        { class: "left" },
        html("strong", {}, `${count(lane.remaining)} left`),
        outlook && ` · ${outlook}`,
      ),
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

const scenarioButtons = SCENARIOS.map((scenario) =>
  button(scenario.name, () => load(scenario), { class: "chip" }),
);
const stepButtons = [0, 1, 2].map((step) => button("", () => wait(step)));
fill(byId("scenarios"), ...scenarioButtons);
fill(byId("play-steps"), ...stepButtons);
byId("send-1").addEventListener("click", () => sendRequests(1));
byId("send-50").addEventListener("click", () => sendRequests(50));
byId("play-clear").addEventListener("click", () => load());
form.addEventListener("change", () => change(() => ({})));
onSubmit(form, () => change(() => ({})));
addEventListener("resize", draw);

export function showPlayground() {
  showRate(shown?.script);
  if (shown) draw();
  else load(SCENARIOS[0]);
}
