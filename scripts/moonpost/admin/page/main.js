// Starts the dashboard, and shows the view that the address names.
//
// A view is a function of the address's parameters and of `page`. It gives `draw`, which makes its content from its
// state, and may give `load`, which runs at the start and after each action, and with `polls` at each tick as well.

import { delayedView } from "./delayed.js";
import { h, render } from "./dom.js";
import { failureView } from "./failure.js";
import { failuresView } from "./failures.js";
import { drawFrame } from "./frame.js";
import { followJobs } from "./jobs.js";
import { listenToKeys } from "./keys.js";
import { keepLive, live } from "./live.js";
import { overviewView } from "./overview.js";
import { traceView } from "./trace.js";
import { button } from "./widgets.js";

const VIEWS = {
  overview: overviewView,
  failures: failuresView,
  failure: failureView,
  delayed: delayedView,
  trace: traceView,
};
const main = document.getElementById("view");
let current;

function open() {
  const [, wanted, query] = location.hash.match(/^#\/(\w*)\??(.*)$/) ?? [];
  const name = Object.hasOwn(VIEWS, wanted) ? wanted : "overview";
  let trouble;
  const page = (current = {
    name,
    loading: 0,
    isOpen: () => current === page,
    draw() {
      if (!page.isOpen()) return;
      const problem =
        trouble &&
        h(
          "div.banner.bad",
          h("span", `Could not load this: ${trouble.message}`),
          button("plain", "Try again", () => page.load()),
        );
      render(main, h("div", problem), h("div.view", view.draw()));
    },
    async load(action = view.load) {
      page.loading++;
      try {
        await action?.();
        trouble = undefined;
      } catch (error) {
        trouble = error;
      }
      page.loading--;
      page.draw();
    },
    tick: () => ((view.polls || trouble) && !page.loading ? page.load() : page.draw()),
  });
  const view = VIEWS[name](Object.fromEntries(new URLSearchParams(query)), page);
  main.replaceChildren();
  drawFrame(name);
  page.draw();
  page.load();
}

addEventListener("hashchange", () => {
  open();
  main.focus();
  scrollTo(0, 0);
});
live.addEventListener("tick", () => {
  drawFrame(current.name);
  current.tick();
});
live.addEventListener("changed", () => current.load());
open();
listenToKeys();
keepLive();
followJobs();
