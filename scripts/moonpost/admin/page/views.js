// Every view, by its name in the address. One with a `tab` is in the navigation, with its `count` if that is not 0.
//
// `open` is a function of the address's parameters and of `page` (see main.js). It gives `draw`, which makes the content
// from its state, and may give `load`, which runs at the start, after each action and at each tick. A view that is slow
// to load is loaded less often, and one that `holds` not at all; either then says how old it is.

import { delayedView } from "./delayed.js";
import { failureView } from "./failure.js";
import { failuresView } from "./failures.js";
import { overviewView } from "./overview.js";
import { traceView } from "./trace.js";
import { waiterView, waitingView } from "./waiting.js";

export const VIEWS = {
  overview: { open: overviewView, tab: "Overview" },
  failures: { open: failuresView, tab: "Failures", count: (seen) => seen.failed?.failed, tone: "bad" },
  failure: { open: failureView, under: "failures" },
  delayed: { open: delayedView, tab: "Delayed", count: (seen) => seen.outbox?.delayed },
  waiting: { open: waitingView, tab: "Waiting", count: (seen) => seen.places.waiting },
  waiter: { open: waiterView, under: "waiting" },
  trace: { open: traceView },
};

export const TABS = Object.entries(VIEWS).filter(([, view]) => view.tab);
