// Starts the dashboard, and shows the view that the address names.

import { h, render } from "./dom.js";
import { clock, now } from "./format.js";
import { drawFrame } from "./frame.js";
import { followJobs } from "./jobs.js";
import { listenToKeys } from "./keys.js";
import { keepLive, live } from "./live.js";
import { VIEWS } from "./views.js";
import { button, link } from "./widgets.js";

const QUICK_SECONDS = 0.5;
const REST_FACTOR = 10;
const FRESH_SECONDS = 5;
const main = document.getElementById("view");
let current;

async function open() {
  const [, wanted, query] = location.hash.match(/^#\/(\w*)\??(.*)$/) ?? [];
  const name = Object.hasOwn(VIEWS, wanted) ? wanted : "overview";
  const parameters = Object.fromEntries(new URLSearchParams(query));
  const scroll = history.state?.scroll ?? 0;
  let trouble, loadedAt;
  let [loading, restUntil] = [0, 0];
  const again = (text) => button("plain", text, () => page.load());
  const note = () =>
    trouble
      ? h(
          "div.banner.bad",
          h(
            "span",
            `Could not load this: ${trouble.message}.`,
            loadedAt && ` What you see is from ${clock(loadedAt)}.`,
          ),
          again("Try again"),
        )
      : view.load && now() - loadedAt > FRESH_SECONDS && h("div.age", `As of ${clock(loadedAt)}`, again("Refresh"));
  const page = (current = {
    name,
    isOpen: () => current === page,
    /** Goes to this view with some parameters changed. */
    go: (changes) => (location.hash = link(name, { ...parameters, ...changes })),
    /** The same in place, without an entry in the browser's history. */
    amend(changes) {
      history.replaceState(history.state, "", link(name, Object.assign(parameters, changes)));
      page.load();
    },
    draw: () =>
      page.isOpen() && render(main, h("div", trouble && note()), h("div.view", view.draw(), !trouble && note())),
    async load() {
      const began = now();
      loading++;
      try {
        await view.load?.();
        [trouble, loadedAt] = [undefined, now()];
        restUntil = now() + REST_FACTOR * (now() - began - QUICK_SECONDS);
      } catch (error) {
        trouble = error;
      }
      loading--;
      page.draw();
    },
    tick() {
      page.draw();
      if (view.load && !loading && (trouble || (!view.holds?.() && now() >= restUntil))) page.load();
    },
  });
  const view = VIEWS[name].open(parameters, page);
  main.replaceChildren();
  drawFrame(name);
  page.draw();
  scrollTo(0, 0);
  await page.load();
  if (page.isOpen() && scroll) scrollTo(0, scroll);
}

// The browser would restore the scroll before the view has its content.
history.scrollRestoration = "manual";
for (const event of ["click", "keydown", "beforeunload"])
  addEventListener(event, ({ repeat }) => repeat || history.replaceState({ scroll: scrollY }, ""), true);
addEventListener("hashchange", () => {
  open();
  main.focus({ preventScroll: true });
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
