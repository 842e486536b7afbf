// Confirms a replay or a discard, starts it on the worker, and shows its progress.

import { call, get } from "./api.js";
import { ask, attempt } from "./dialog.js";
import { h, render } from "./dom.js";
import { count, number, visible } from "./format.js";
import { changed } from "./live.js";
import { button, link } from "./widgets.js";

const POLL_MILLISECONDS = 300;
const FADE_MILLISECONDS = 8000;
const WORDS = {
  replay: {
    verb: "Replay",
    doing: "Replaying",
    did: "Replayed",
    effect: "Each message is sent again with fresh attempts. Steps that have finished do not run again.",
  },
  discard: {
    verb: "Discard",
    doing: "Discarding",
    did: "Discarded",
    effect: "The messages are deleted for good, and will never be handled.",
  },
};
const COMMITTED = "Only the records are deleted. Their messages have been handled, and that stands.";
const NAMED = 10;
const shown = new Map();

function dismiss(id) {
  shown.delete(id);
  draw();
}

function toast(job) {
  const { doing, did } = WORDS[job.action];
  const running = job.state === "running";
  const progress = `${doing} ${number(job.done + job.refused)}${job.total ? ` of ${number(job.total)}` : ""}…`;
  const outcome = `${job.state === "finished" ? "" : "Stopped. "}${did} ${count(job.done, "failure")}.`;
  const stop = () => attempt("stop", () => call("DELETE", `api/jobs/${job.id}`));
  const refusal = (one) =>
    h("li", h("a", { href: link("failure", { ref: one.ref }) }, one.id ?? one.ref), `: ${one.error}`);
  return h(
    "div.toast",
    { "data-key": job.id },
    h(
      "div.line",
      h("strong", { role: running ? undefined : "status" }, running ? progress : outcome),
      running ? button("quiet", "Stop", stop) : button("quiet", "Dismiss", () => dismiss(job.id)),
    ),
    running &&
      h("progress", {
        "aria-label": doing,
        max: job.total || undefined,
        value: job.total ? job.done + job.refused : undefined,
      }),
    job.error && h("p.bad-text", job.error),
    !running &&
      job.refused > 0 && [
        h("p.bad-text", `Left ${count(job.refused, "failure")} alone:`),
        h("ul", job.refusals.map(refusal)),
      ],
  );
}

const draw = () => render(document.getElementById("jobs"), [...shown.values()].map(toast));

async function follow(job) {
  for (;;) {
    shown.set(job.id, job);
    draw();
    if (job.state !== "running") break;
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
    const lost = {
      ...job,
      state: "failed",
      error: "This job is no longer known. What it did not reach is unchanged.",
    };
    job = await get(`jobs/${job.id}`).catch((error) => (error.code === "missing" ? lost : job));
  }
  changed();
  if (job.state === "finished" && !job.refused) setTimeout(() => dismiss(job.id), FADE_MILLISECONDS);
  return job;
}

/** Takes up the jobs that were running before this page was opened. */
export async function followJobs() {
  const { jobs } = await get("jobs").catch(() => ({ jobs: [] }));
  jobs.filter((job) => job.state === "running").forEach(follow);
}

function whatHappened([name, { consumer, uncertain: step }], amount) {
  const option = (value, title, text) =>
    h(
      "label.option",
      h("input", { type: "radio", name, value, required: true }),
      h("span", h("strong", title), h("small", text)),
    );
  return h(
    "fieldset",
    h(
      "legend",
      "Step ",
      h("code", step),
      ` of ${consumer}`,
      " began, and nobody knows how it ended. Check with the system that it calls. What happened?",
    ),
    option("happened", "It happened", "Take the step as done, and go on after it."),
    option("rerun", "It did not happen", "Run the step again. If it did happen, it will then have happened twice."),
    amount !== 1 &&
      option(
        "",
        "It differs, or I do not know",
        "Leave those that are uncertain at this step alone, and replay the others.",
      ),
  );
}

/** What `triageButtons` needs to act on just these records, as they are now. */
export const exactly = (records) => ({
  which: {
    refs: records.map((one) => one.ref),
    versions: Object.fromEntries(records.map((one) => [one.ref, one.version])),
  },
  amount: records.length,
  about:
    records
      .slice(0, NAMED)
      .map((one) => visible(one.id))
      .join("\n") + (records.length > NAMED ? `\nand ${number(records.length - NAMED)} more` : ""),
  uncertain: () => records,
  replayable: records.some((one) => one.status !== "success" && one.stage !== "write"),
  committed: records.every((one) => one.status === "success" || one.stage === "write"),
});

/** One question for each uncertain step among some records, and a function that reads the answers from the form. */
export function stepQuestions(records, amount) {
  const steps = new Map(records.filter((one) => one.uncertain).map((one) => [`${one.consumer}:${one.uncertain}`, one]));
  return [
    [...steps].map((step) => whatHappened(step, amount)),
    (form) => Object.fromEntries([...form].filter(([name, answer]) => steps.has(name) && answer)),
  ];
}

/**
 * The two buttons for some failures. `which` is the API's way to name them; `uncertain` gives records to look among
 * for uncertain steps; `then` hears of the job once it has begun.
 */
export function triageButtons({
  which,
  amount,
  about,
  label = "",
  uncertain,
  replayable = true,
  committed,
  lead,
  then,
}) {
  const run = (action) =>
    attempt(action, async () => {
      const { verb, effect } = WORDS[action];
      const place = location.hash;
      const [questions, answers] = stepQuestions((action === "replay" && (await uncertain?.())) || [], amount);
      if (place !== location.hash) return;
      const rest = action === "replay" && !which.refs && " An uncertain step that is not named here is left alone.";
      const form = await ask({
        title: `${verb} ${count(amount, committed ? "record" : "failure")}?`,
        content: [about && h("pre", about), h("p", committed ? COMMITTED : effect, rest), questions],
        confirm: verb,
        danger: action === "discard",
      });
      if (!form) return;
      const job = await call("POST", "api/jobs", { action, ...which, steps: answers(form) });
      then?.();
      await follow(job);
    });
  return [
    replayable && button(`${lead ? "primary" : "plain"}.replay`, `Replay ${label}`.trim(), () => run("replay")),
    button("plain.discard", `Discard ${label}`.trim(), () => run("discard")),
  ];
}
