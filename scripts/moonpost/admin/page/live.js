// The app's overview and its last day, kept fresh while the tab can be seen.

import { get } from "./api.js";
import { now, setClock } from "./format.js";

const POLL_MILLISECONDS = 2000;
const KEEP_SECONDS = 86400;

/** Sends "tick" after each look, and "changed" when an operator's action has changed the app. */
export const live = Object.assign(new EventTarget(), { overview: undefined, error: undefined, samples: [] });

/** The samples' times are by Redis's clock. */
let redisAhead = 0;
export const samplesNow = () => now() + redisAhead;

async function look() {
  try {
    const overview = await get("overview");
    const { up, time } = overview.servers.redis;
    setClock(overview.at);
    Object.assign(live, { overview, error: undefined });
    if (up) {
      redisAhead = time - overview.at;
      const { samples } = await get("history", { since: live.samples.at(-1)?.at }).catch(() => ({ samples: [] }));
      live.samples = [...live.samples, ...samples].filter((sample) => sample.at > time - KEEP_SECONDS);
    }
  } catch (error) {
    live.error = error;
  }
  live.dispatchEvent(new Event("tick"));
}

let hurry = () => {};

export function changed() {
  hurry();
  live.dispatchEvent(new Event("changed"));
}

export async function keepLive() {
  document.addEventListener("visibilitychange", () => hurry());
  for (;;) {
    const hurried = new Promise((resolve) => (hurry = resolve));
    if (!document.hidden || !live.overview) await look();
    await Promise.race([hurried, new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS))]);
  }
}
