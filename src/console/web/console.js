// The console's entry: shows the view that the address names, such as `#subject?domain=shop`, and
// keeps it current.

import { refreshClients, showClients } from "./clients.js";
import { refresh, showRulesView } from "./overview.js";
import { showPlayground } from "./playground.js";
import { refreshSubject, showSubject } from "./subject.js";

const POLL_MS = 2000;

/**
 * @typedef {object} View
 * @property {(query: URLSearchParams) => void} [show]
 * @property {() => Promise<unknown>} [refresh]
 */

/** @type {Record<string, View>} */
const VIEWS = {
  rules: { show: showRulesView },
  clients: { show: showClients, refresh: refreshClients },
  subject: { show: showSubject, refresh: refreshSubject },
  playground: { show: showPlayground },
};

let view = VIEWS.rules;

/** @type {Map<Element, HTMLElement>} What last had the focus in each view. */
const lastFocused = new Map();

function route() {
  const { pathname, searchParams } = new URL(`view:/${location.hash.slice(1).replace(/^\/+/, "")}`);
  const name = Object.keys(VIEWS).find((each) => pathname === `/${each}`) ?? "rules";
  for (const section of document.querySelectorAll("section"))
    section.hidden = section.id !== `${name}-view`;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.getAttribute("href") === `#${name}` ? "page" : null;
  }
  view = VIEWS[name];
  view.show?.(searchParams);
}

/** Refreshes the view and the health banners, one round at a time, while the tab is visible. */
async function poll() {
  if (!document.hidden) await Promise.all([refresh(), view.refresh?.()]);
  setTimeout(poll, POLL_MS);
}

/** If the focus was in the view that has just been hidden, moves it into the one on show. */
function rescueFocus() {
  if (document.activeElement !== document.body && document.activeElement?.checkVisibility()) return;
  const section = document.querySelector("section:not([hidden])");
  const last = section && lastFocused.get(section);
  (last?.checkVisibility() ? last : section?.querySelector("h1"))?.focus();
}

addEventListener("focusin", ({ target }) => {
  if (!(target instanceof HTMLElement)) return;
  const section = target.closest("section");
  if (section) lastFocused.set(section, target);
});
addEventListener("hashchange", () => {
  route();
  rescueFocus();
});
addEventListener("token", () => {
  route();
  refresh();
});
route();
poll();
