// The subject view: look one up, reset its counters, and set or remove its override.

import { call, latestOnly } from "./api.js";
import { attempt, byId, fill, onSubmit, setText } from "./dom.js";
import { focusGap, readSubject, subjectQuery, subjectText, writeSubject } from "./entries.js";
import { explanationView, usageView } from "./findings.js";
import { limit } from "./format.js";
import { drawOverrides, loadOverrides } from "./overrides.js";

/** @import { Subject } from "./entries.js" */

const element = (/** @type {string} */ id) => byId(id, HTMLElement);
const overrideLimit = byId("override-limit", HTMLInputElement);
const overrideWindow = byId("override-window", HTMLInputElement);
const overrideAlgorithm = byId("override-algorithm", HTMLSelectElement);
const overrideBurst = byId("override-burst", HTMLInputElement);

/** @type {Subject | undefined} The last one asked about. */
let wanted;
/** @type {Subject | undefined} The one on show. Changes go to it, whatever has been typed since. */
let shown;

const lookUp = latestOnly(
  async () => {
    const subject = wanted;
    if (!subject) return undefined;
    const [usage, explanation] = await Promise.all([
      call("GET", `/usage?${subjectQuery(subject)}`),
      call("POST", "/console/explain", subject),
    ]);
    return { subject, usage, explanation };
  },
  (found) => {
    if (!found) return;
    if (found.subject !== shown) {
      overrideLimit.value = String(found.usage.limit ?? "");
      overrideWindow.value = String(found.usage.window_seconds ?? 60);
      overrideAlgorithm.value = found.usage.overridden ? found.usage.algorithm : "";
      overrideBurst.value = String((found.usage.overridden && found.usage.burst) || "");
    }
    setShown(found.subject);
    setText(element("found-name"), subjectText(found.subject));
    element("reset").hidden = !found.usage.algorithm;
    element("remove-override").hidden = !found.usage.overridden;
    fill(element("usage"), ...usageView(found.usage));
    fill(element("explanation"), ...explanationView(found.explanation));
  },
);

const listOverrides = latestOnly(loadOverrides, (listing) =>
  drawOverrides(listing, beginSubject, (override) => remove(`id=${override.id}`, override)),
);

/** @param {Subject | undefined} subject */
function setShown(subject) {
  shown = subject;
  element("found").hidden = !subject;
  element("no-subject").hidden = Boolean(subject);
}

/**
 * Brings the view up to date, after making a change if there is one.
 * @param {() => Promise<string>} [change] Gives the words that confirm it.
 */
function refresh(change) {
  fill(element("subject-done"));
  return attempt(element("subject-error"), async () => {
    if (change) setText(element("subject-done"), await change());
    await Promise.all([lookUp(), listOverrides()]);
  });
}

/** @param {Subject | undefined} subject */
function ask(subject) {
  wanted = subject;
  setShown(undefined);
  refresh();
}

/**
 * @param {string | URLSearchParams} query
 * @param {Subject} subject
 */
function remove(query, subject) {
  refresh(async () => {
    await call("DELETE", `/config?${query}`);
    return `Removed the override of ${subjectText(subject)}.`;
  });
}

/** @param {Subject} subject */
async function reset(subject) {
  const { cleared } = await call("POST", "/reset", subject);
  return cleared
    ? `Reset the counters of ${subjectText(subject)}.`
    : "No limit applies, so there was nothing to reset.";
}

/** @param {Subject} subject */
async function override(subject) {
  const set = await call("POST", "/config", {
    ...subject,
    limit: overrideLimit.valueAsNumber,
    window_seconds: overrideWindow.valueAsNumber,
    algorithm: overrideAlgorithm.value || undefined,
    burst: overrideBurst.valueAsNumber || undefined,
    expires_in_seconds: Number(byId("override-expiry", HTMLSelectElement).value) || undefined,
  });
  return `${subjectText(subject)} now has ${limit(set)}.${set.warning ? ` But ${set.warning}.` : ""}`;
}

/** @param {(subject: Subject) => Promise<string>} change */
function changeShown(change) {
  const subject = (wanted = shown);
  if (subject) refresh(() => change(subject));
}

onSubmit(byId("subject-form", HTMLFormElement), () => ask(readSubject()));
onSubmit(byId("override-form", HTMLFormElement), () => changeShown(override));
element("reset").addEventListener("click", () => changeShown(reset));
element("remove-override").addEventListener("click", () => shown && remove(subjectQuery(shown), shown));
writeSubject({ domain: "default", entries: ["client_id", "endpoint"].map((key) => ({ key, value: "" })) });

export function showSubject() {
  refresh();
}

/**
 * Opens the view on a subject, and looks it up unless values remain to be typed.
 * @param {Subject} subject
 */
export function beginSubject({ domain, entries }) {
  location.hash = "subject";
  // The address changes the view a moment later, and a hidden field cannot take the focus.
  element("subject-view").hidden = false;
  writeSubject({ domain, entries });
  element("look-up").focus();
  ask(focusGap() ? undefined : { domain, entries });
}
