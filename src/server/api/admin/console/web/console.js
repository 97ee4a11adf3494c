// The console's entry: shows the view that the address names.

import { poll } from "./overview.js";
import { showPlayground } from "./playground.js";
import { showSubject } from "./subject.js";

/** @type {Record<string, () => void>} What each view does when it comes into sight. */
const VIEWS = { rules: () => {}, subject: showSubject, playground: showPlayground };

function route() {
  const name = Object.keys(VIEWS).find((each) => location.hash === `#${each}`) ?? "rules";
  for (const view of document.querySelectorAll("section")) view.hidden = view.id !== `${name}-view`;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.getAttribute("href") === `#${name}` ? "page" : null;
  }
  VIEWS[name]();
}

addEventListener("hashchange", route);
route();
poll();
