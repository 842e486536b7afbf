// What stands around every view: the navigation, the look-up, and the banners that say what is away.

import { h, render } from "./dom.js";
import { clock, compact, sentence } from "./format.js";
import { showKeys } from "./keys.js";
import { changed, live } from "./live.js";
import { TABS, VIEWS } from "./views.js";
import { button, link } from "./widgets.js";

const root = document.documentElement;
if (localStorage.theme) root.dataset.theme = localStorage.theme;

function switchTheme() {
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = localStorage.theme = dark ? "light" : "dark";
}

function lookUp(event) {
  event.preventDefault();
  const id = new FormData(event.target).get("id").trim();
  if (id) location.hash = link("trace", { id });
  changed(); // The address may be the same.
}

function banners({ overview, error }) {
  const banner = (title, text, detail) =>
    h("div.banner.bad", h("span", h("strong", title), " ", text, detail && h("small", detail)));
  if (error) {
    const stale = overview ? `What you see is from ${clock(overview.at)}.` : "";
    return banner("No news from the worker.", `${stale} The page keeps trying.`, error.message);
  }
  const grave = overview?.health.troubles.filter((one) => one.level === "fail") ?? [];
  const once = new Map(grave.map((one) => [one.title, one]));
  return [...once.values()].map((one) => banner(`${one.title}.`, sentence(one.advice), one.message));
}

export function drawFrame(view) {
  const seen = live.overview;
  const tab = ([name, { tab: title, count, tone = "" }]) =>
    h(
      "a",
      { href: link(name), "aria-current": name === (VIEWS[view].under ?? view) && "page" },
      title,
      seen && count?.(seen) > 0 && h(`span.count.${tone}`, compact(count(seen))),
    );
  const failed = seen?.failed?.failed;
  document.title = seen ? `${failed ? `(${compact(failed)}) ` : ""}${seen.app} · Moonpost` : "Moonpost";
  render(
    document.getElementById("top"),
    h(
      "a.brand",
      { href: link("overview") },
      h("img", { src: "page/icon.svg", alt: "" }),
      "Moonpost",
      h("span.muted", seen?.app),
    ),
    h("nav", { "aria-label": "Views" }, TABS.map(tab)),
    h(
      "form",
      { role: "search", onsubmit: lookUp },
      h("input", {
        id: "look-up",
        name: "id",
        type: "search",
        placeholder: "Look up a message id",
        "aria-label": "Look up a message id",
      }),
    ),
    h(
      "div.tools",
      button("quiet", h("span.contrast"), switchTheme, {
        "aria-label": "Switch between light and dark",
        title: "Light or dark",
      }),
      button("quiet", "?", showKeys, { "aria-label": "Keyboard shortcuts", title: "Keyboard shortcuts" }),
    ),
  );
  render(document.getElementById("banners"), banners(live));
}
