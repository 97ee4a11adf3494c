// The subject view: look one up, reset its counters, and set or remove its override. The address
// names the subject.

import { call, latestOnly } from "./api.js";
import { attempt, byId, fill, html, onSubmit, prose, refill, setText } from "./dom.js";
import { readBlock, readDraft, startDraft } from "./draft.js";
import { focusGap, readSubject, writeSubject } from "./entries.js";
import { explanationView, inForceView, usageView } from "./findings.js";
import { refreshOverrides, removeOverride, restoreOverride, turnOverrides } from "./overrides.js";
import { onPress } from "./widgets.js";
import { subjectOf, subjectQuery, subjectText } from "./subjects.js";
import { effectText, expiryText } from "./terms.js";

/** @import { Findings } from "./findings.js" */
/** @import { Subject } from "./subjects.js" */
/**
 * What a change did.
 * @typedef {{text: string, warning?: string, undo?: () => Promise<unknown>}} Done
 */
/** @typedef {Findings & {subject: Subject}} Found */

/** @type {Subject | undefined} The one that the address names. */
let wanted;
/**
 * What is on show. Changes go to its subject, whatever has been typed since.
 * @type {Found | undefined}
 */
let shown;

const lookUp = latestOnly(async () => {
  const subject = wanted;
  if (!subject) return undefined;
  /** @type {Found} */
  const found = { subject, ...(await call("POST", "/console/subject", subject)) };
  // A subject can still be overridden when its usage cannot be read.
  const unread = (/** @type {Error} */ error) => error.message;
  if (found.counted_as) {
    // A `read` token gets secret values back in their short form, so typed values are used again.
    const entries = found.counted_as.entries.map((entry, index) =>
      subject.entries[index].value === undefined ? entry : subject.entries[index],
    );
    const query = subjectQuery({ ...found.counted_as, entries });
    found.usage = await call("GET", `/usage?${query}`).catch(unread);
  }
  return found;
}, show);

const ownOverride = (/** @type {Found | undefined} */ found) =>
  (found?.is_own && found.override) || undefined;

/** @param {Found | undefined} found */
function show(found) {
  const basis = (/** @type {Found | undefined} */ each) =>
    JSON.stringify([each?.subject, ownOverride(each)]);
  if (found && basis(found) !== basis(shown)) startDraft(found.limits, ownOverride(found));
  shown = found;
  byId("found").hidden = !found;
  byId("no-subject").hidden = Boolean(found);
  if (!found) return;
  setText(byId("found-name"), subjectText(found.subject));
  byId("reset").hidden = typeof found.usage !== "object" || found.usage.limit === null;
  byId("remove-override").hidden = !found.is_own;
  refill(byId("usage"), ...usageView(found));
  refill(byId("in-force"), ...inForceView(found));
  refill(byId("explanation"), ...explanationView(found));
}

export function refreshSubject() {
  return Promise.all([attempt(byId("look-up-error"), lookUp), refreshOverrides()]);
}

/**
 * Makes a change, and shows how it went right under the button that asked for it.
 * @param {HTMLElement} place The block that the button is in.
 * @param {() => Promise<Done>} change
 */
async function report(place, change) {
  const result = byId("result");
  const done = byId("subject-done");
  const hadFocus = place.contains(document.activeElement);
  fill(done);
  place.append(result);
  await attempt(byId("subject-error"), async () => {
    const { text, warning, undo } = await change();
    const undoer = html("button", { id: "undo", type: "button", "data-once": true }, "Undo");
    onPress(undoer, () => report(place, async () => (await undo?.(), { text: "Undone." })));
    done.classList.toggle("caution", Boolean(warning));
    const line = html("div", { class: "row" }, html("p", { class: "grow" }, text), undo && undoer);
    fill(done, line, warning && html("p", {}, ...prose(`But ${warning}.`)));
  });
  result.scrollIntoView({ block: "nearest" });
  await refreshSubject();
  result.scrollIntoView({ block: "nearest" });
  // The button may have gone with what it changed.
  if (
    hadFocus &&
    !(place.contains(document.activeElement) && document.activeElement?.checkVisibility())
  )
    done.focus();
}

/**
 * @param {Found} found
 * @returns {Promise<Done>}
 */
async function reset({ subject, counted_as }) {
  const { cleared } = await call("POST", "/reset", counted_as ?? subject);
  return {
    text: cleared
      ? `Reset the counters of ${subjectText(subject)}.`
      : "No limit applies, so nothing was reset.",
  };
}

/**
 * @param {Found} found
 * @param {object} terms
 * @returns {Promise<Done>}
 */
async function override({ subject }, terms) {
  const set = await call("POST", "/config", { ...subject, ...terms });
  const undo = () => (set.replaced ? restoreOverride(set.replaced) : removeOverride(set));
  return {
    text: `Set for ${subjectText(subject)}: ${effectText(set)}, ${expiryText(set)}.`,
    warning: set.warning,
    undo,
  };
}

/**
 * @param {Found} found
 * @returns {Promise<Done>}
 */
async function remove({ subject }) {
  const removed = await call("DELETE", `/config?${subjectQuery(subject)}`);
  return {
    text: `Removed the override of ${subjectText(subject)}.`,
    undo: () => restoreOverride(removed),
  };
}

/**
 * Each button, the block that it is in, and its change.
 * @type {[string, string, (found: Found) => Promise<Done>][]}
 */
const CHANGES = [
  ["reset", "standing", reset],
  ["set-override", "override-form", (found) => override(found, readDraft())],
  ["block", "override-form", (found) => override(found, readBlock())],
  ["remove-override", "override-form", remove],
];
for (const [id, place, change] of CHANGES) {
  onPress(byId(id, HTMLButtonElement), async () => {
    const found = shown;
    if (found) await report(byId(place), () => change(found));
  });
}

/** @param {Subject} subject */
function goTo(subject) {
  const hash = `#subject?${subjectQuery(subject)}`;
  if (location.hash === hash) refreshSubject();
  else location.hash = hash;
}

/** @param {Subject | undefined} subject */
function ask(subject) {
  wanted = subject;
  show(undefined);
  fill(byId("subject-done"));
  fill(byId("subject-error"));
}

/** @param {URLSearchParams} query Without a subject, the last one stays. */
export function showSubject(query) {
  const subject = subjectOf(query);
  if (subject) {
    const typed = String(subjectQuery(readSubject())) === String(subjectQuery(subject));
    // A link may have been followed from far down the page.
    if (!typed) scrollTo(0, 0);
    if (!typed) writeSubject(subject);
    ask(subject);
  } else if (wanted) {
    history.replaceState(null, "", `#subject?${subjectQuery(wanted)}`);
  }
  turnOverrides();
  attempt(byId("look-up-error"), lookUp);
}

/**
 * Opens the view on a subject, and looks it up unless values remain to be typed.
 * @param {Subject} subject
 */
export function beginSubject(subject) {
  if (subject.entries.every(({ value }) => value)) return goTo(subject);
  ask(undefined);
  location.hash = "subject";
  // The address changes the view a moment later, and a hidden field cannot take the focus.
  byId("subject-view").hidden = false;
  writeSubject(subject);
  focusGap();
}

onSubmit(byId("subject-form", HTMLFormElement), () => goTo(readSubject()));
addEventListener("overrides", refreshSubject);
writeSubject({ domain: "default", entries: ["client_id", "endpoint"].map((key) => ({ key })) });
