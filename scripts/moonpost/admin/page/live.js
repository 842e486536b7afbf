// The app's overview and its last hour, kept fresh while the tab can be seen.

import { get } from "./api.js";
import { setClock } from "./format.js";

const POLL_MILLISECONDS = 2000;
const KEEP_SECONDS = 3600;

/** Sends "tick" after each look, and "changed" when an operator's action has changed the app. */
export const live = Object.assign(new EventTarget(), { overview: undefined, error: undefined, samples: [] });

async function look() {
  try {
    const overview = await get("overview");
    const { samples } = await get("history", { since: live.samples.at(-1)?.at });
    setClock(overview.at);
    live.samples = [...live.samples, ...samples].filter((sample) => sample.at > overview.at - KEEP_SECONDS);
    Object.assign(live, { overview, error: undefined });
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
