// The console's entry: shows the view that the address names, such as `#subject?domain=shop`, and
// keeps it current.

import { refreshClients, showClients } from "./clients.js";
import { refresh } from "./overview.js";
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
  rules: {},
  clients: { show: showClients, refresh: refreshClients },
  subject: { show: showSubject, refresh: refreshSubject },
  playground: { show: showPlayground },
};

let view = VIEWS.rules;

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

addEventListener("hashchange", route);
addEventListener("token", () => {
  route();
  refresh();
});
route();
poll();
