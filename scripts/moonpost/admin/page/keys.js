// Keyboard shortcuts. Each does what a control that Tab reaches does too.

import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { TABS } from "./views.js";
import { facts, link } from "./widgets.js";

const row = () => document.activeElement.closest("tbody tr");
// What is selected comes first, then the row that has the focus, and only then all that the view shows.
const press = (selector) =>
  [document.querySelector(".chosen"), row(), ...document.querySelectorAll(".heading, .card-head")]
    .find((place) => place?.matches(".chosen") || place?.querySelector(selector))
    ?.querySelector(selector)
    ?.click();

function move(by) {
  const rows = [...document.querySelectorAll("main tbody tr")].filter((one) => one.querySelector("a, button"));
  rows[row() ? rows.indexOf(row()) + by : 0]?.querySelector("a, button").focus();
}

const KEYS = {
  ...Object.fromEntries(TABS.map(([name, { tab }], index) => [index + 1, [tab, () => (location.hash = link(name))]])),
  "/": [
    "Search, or look up an id",
    () => (document.getElementById("search") ?? document.getElementById("look-up")).focus(),
  ],
  j: ["Next row", () => move(1)],
  k: ["Previous row", () => move(-1)],
  x: ["Select the row", () => row()?.querySelector("[type=checkbox]")?.click()],
  r: ["Replay, after a confirmation", () => press(".replay")],
  d: ["Discard, after a confirmation", () => press(".discard")],
  "?": ["This list", showKeys],
};

export function showKeys() {
  ask({
    title: "Keyboard shortcuts",
    content: facts(Object.entries(KEYS).map(([key, [what]]) => [h("kbd", key), what])),
  });
}

export function listenToKeys() {
  addEventListener("keydown", (event) => {
    const typing = event.target.matches("textarea, input:not([type=checkbox])");
    if (document.querySelector("dialog[open]") || event.ctrlKey || event.metaKey || event.altKey) return;
    if (typing && event.key === "Escape") {
      event.preventDefault(); // It would empty a search box.
      document.getElementById("view").focus();
    }
    if (typing || !Object.hasOwn(KEYS, event.key)) return;
    event.preventDefault();
    KEYS[event.key][1]();
  });
}
