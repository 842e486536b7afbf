// The overview: whether the app works, its charts, its consumers and its workers.

import { call } from "./api.js";
import { chart } from "./chart.js";
import { ask, attempt, notify } from "./dialog.js";
import { h } from "./dom.js";
import { count, number, sentence, span } from "./format.js";
import { lineCards } from "./lines.js";
import { changed, live, samplesNow } from "./live.js";
import { badge, button, card, empty, link, table } from "./widgets.js";

const TONES = { ok: "good", note: "warn", warn: "warn", fail: "bad" };
const RANGES = [
  [60, "1 min"],
  [300, "5 min"],
  [3600, "1 hour"],
  [86400, "24 hours"],
];
const WAITING = { paused: ["warn", "Paused"], breaker: ["bad", "Breaker open"], rate: ["info", "Rate limited"] };
const CHARTS = [
  {
    title: "Throughput",
    unit: "per second",
    isRate: true,
    series: [
      ["done", "Handled", "info"],
      ["sent", "Sent", "good"],
    ],
  },
  {
    title: "Failures",
    unit: "per second",
    isRate: true,
    series: [
      ["failed", "Failed", "bad"],
      ["retried", "Retried", "warn"],
    ],
  },
  {
    title: "Backlog",
    unit: "messages",
    series: [
      ["ready", "Queued", "info"],
      ["retrying", "Retrying", "warn"],
      ["outbox", "Outbox", "good"],
    ],
  },
];

/** Those of level "fail" have a banner over every view, and a note needs no more than its tile or row. */
const warnings = ({ health }) =>
  h(
    "div.stack",
    health.troubles
      .filter((one) => one.level === "warn")
      .map((one) => h("div.banner.warn", h("span", sentence(one.message), h("small", sentence(one.advice))))),
  );

/** Each of a consumer's messages is in one of these: a tile and a column. A rare one shows only where it occurs. */
const PLACES = [
  { name: "ready", title: "Queued", note: "in RabbitMQ" },
  { name: "parked", title: "Parked", note: "in keys' lines", rare: true },
  { name: "held", title: "Held", note: "by a worker" },
  { name: "running", title: "Running", note: "in a handler" },
  { name: "retrying", title: "Retrying", note: "or deferred" },
  { name: "waiting", title: "Waiting", note: "in a workflow", view: "waiting", rare: true },
  { name: "woken", title: "Woken", note: "and to run again", rare: true },
];
const occurred = new Set();
function shownPlaces({ places }) {
  for (const { name } of PLACES) if (places[name] > 0) occurred.add(name);
  return PLACES.filter(({ name, rare }) => !rare || occurred.has(name));
}

function tiles(seen) {
  const { consumers, places, outbox, failed } = seen;
  const sum = (field) => outbox && consumers.reduce((all, one) => all + one[field], 0);
  const tile = (title, value, note, href, tone = "") =>
    h(
      `${href ? "a" : "div"}.card.tile`,
      { href },
      h("span.muted", title),
      h(`strong.${tone}`, number(value)),
      h("small", value === undefined ? "unknown" : note),
    );
  const resent = failed?.resent ? `, ${number(failed.resent)} sent again` : "";
  const unstored = failed?.queued ? `, ${number(failed.queued)} arriving` : "";
  return h(
    "div.tiles",
    tile("Handled", sum("done"), count(sum("duplicate"), "duplicate")),
    shownPlaces(seen).map(({ name, title, note, view }) => tile(title, places[name], note, view && link(view))),
    tile(
      "Outbox",
      outbox?.records,
      outbox?.records && outbox.age ? `waiting for ${span(outbox.age)}` : "awaiting a confirm",
    ),
    tile("Delayed", outbox?.delayed, "to be sent later", link("delayed")),
    tile(
      "Failed",
      failed?.failed,
      `${number(failed?.replaying)} replaying${unstored}${resent}`,
      link("failures"),
      failed?.failed ? "bad-text" : "",
    ),
  );
}

const togglePause = ({ name, waiting }) => {
  const verb = waiting === "paused" ? "resume" : "pause";
  return attempt(`${verb} ${name}`, async () => {
    await call("POST", `api/consumers/${encodeURIComponent(name)}/${verb}`);
    notify(
      verb === "pause" ? `${name} is paused on every worker. Its messages wait in the queue.` : `${name} is resumed.`,
    );
    changed();
  });
};

async function reload() {
  const content = h("p", "Each worker loads the app's files again. One whose load fails keeps the code that it has.");
  if (!(await ask({ title: "Reload every worker?", content, confirm: "Reload" }))) return;
  await attempt("reload", async () => {
    const { workers, silent } = await call("POST", "api/reload");
    const lines = [
      ...workers.map((one) => `${one.worker} ${one.ok ? "reloaded." : `kept its code: ${one.error}`}`),
      ...silent.map((id) => `${id} fell silent before it answered.`),
    ];
    const done = workers.filter((one) => one.ok).length;
    if (done && done === lines.length) notify(`Reloaded ${count(done, "worker")}.`);
    else notify([`Reloaded ${done} of ${count(lines.length, "worker")}.`, lines.map((line) => h("p", line))], true);
    changed();
  });
}

function consumersCard(seen) {
  const { consumers, servers } = seen;
  const known = servers.redis.up && !live.error;
  const total = (field) => (one) => number(one[field]);
  const state = (one) => {
    if (!known) return ["", "Unknown"];
    if (WAITING[one.waiting]) return WAITING[one.waiting];
    if (one.full) return ["bad", "At max_parked"];
    if (one.unread) return ["warn", "No reader"];
    if (one.starved) return ["bad", "Gets nothing"];
    const served = servers.rabbitmq.up && !servers.redis.refusal;
    return one.workers === 0 ? ["bad", "No worker"] : served ? ["good", "Working"] : ["warn", "Waiting"];
  };
  const pause = (one) => {
    const verb = one.waiting === "paused" ? "Resume" : "Pause";
    return button("plain", verb, () => togglePause(one), { "aria-label": `${verb} ${one.name}`, disabled: !known });
  };
  const columns = [
    ["Consumer", "main", (one) => [h("strong", one.name), h("small", one.queue)]],
    ["State", "", (one) => [badge(...state(one)), one.lost > 0 && h("small", `${number(one.lost)} lost`)]],
    ...shownPlaces(seen).map(({ name, title }) => [title, "number", (one) => number(one.places[name])]),
    ["Handled", "number", total("done")],
    [
      "Failed in all",
      "number",
      (one) =>
        one.failed ? h("a", { href: link("failures", { q: one.name }) }, number(one.failed)) : total("failed")(one),
    ],
    ["Workers", "number", total("workers")],
    ["Actions", "act", pause],
  ];
  return card(
    "Consumers",
    [],
    consumers.length ? table(columns, consumers, (one) => one.name) : empty("The app has no consumers."),
  );
}

function webhooksCard({ webhooks }) {
  if (!webhooks?.length) return [];
  const count = (title, field) => [title, "number", (one) => number(one[field])];
  const columns = [
    ["Webhook", "main", (one) => [h("strong", one.name), h("small", one.route)]],
    ["State", "", (one) => (one.workers ? badge("good", "Listening") : badge("bad", "No worker"))],
    count("Accepted", "accepted"),
    count("Rejected", "rejected"),
    count("Errors", "error"),
    count("Too large", "too_large"),
    count("Unavailable", "unavailable"),
  ];
  return [
    card(
      "Webhooks",
      [],
      table(columns, webhooks, (one) => one.name),
    ),
  ];
}

function canaryCard({ canary }) {
  if (!canary) return [];
  const failures = ({ failures, attempts }) =>
    attempts ? `${number(failures)} (${((100 * failures) / attempts).toFixed(1)}%)` : number(undefined);
  const time = ({ seconds, attempts }) =>
    attempts ? `${((1000 * seconds) / attempts).toFixed(1)} ms` : number(undefined);
  const side = (name, title) => [
    [`${title} attempts`, "number", (one) => number(one[name].attempts)],
    [`${title} failures`, "number", (one) => failures(one[name])],
    [`${title} mean time`, "number", (one) => time(one[name])],
  ];
  const columns = [["Consumer", "main", (one) => h("strong", one.name)], ...side("old", "Old"), ...side("new", "New")];
  const share = `${Number((100 * canary.share).toFixed(2))}% of attempts`;
  const progress = `${span(Math.min(canary.elapsed, canary.seconds))} of ${span(canary.seconds)}`;
  return [
    card(
      "Canary",
      h("span.muted", `${canary.new.release} against ${canary.old.release} · ${share} · ${progress}`),
      table(columns, canary.consumers, (one) => one.name),
    ),
  ];
}

const spanCounts = ({ spans }) =>
  spans?.collector ? [number(spans.exported), h("small", `${number(spans.dropped)} dropped`)] : "off";

function workersCard({ workers, workers_known: known, served_by: serving, at }) {
  const state = ({ links, reload_error: refused }) => {
    if (live.error) return badge("", "Unknown");
    const trouble = Object.values(links).find((one) => !one.up);
    if (trouble) return [badge("bad", trouble.blocked ? "Blocked" : "Disconnected"), h("small", trouble.error)];
    return refused ? [badge("warn", "Reload failed"), h("small", refused)] : badge("good", "Working");
  };
  const columns = [
    [
      "Worker",
      "main",
      (one) => [
        h("strong", one.id),
        one.id === serving && h("span.muted", " · this one"),
        h("small", one.roles.join(", ")),
      ],
    ],
    ["State", "", state],
    ["Release", "", (one) => [one.release, one.changed_file && h("small", `${one.changed_file} differs`)]],
    ["Generation", "number", (one) => one.generation],
    ["Handled", "number", (one) => number(one.settled.done)],
    ["Failed in all", "number", (one) => number(one.settled.failed)],
    ...(workers.some((one) => one.spans?.collector) ? [["Spans", "number", spanCounts]] : []),
    ["Up for", "number", (one) => span(at - one.started_at)],
    ["Version", "number", (one) => one.version],
  ];
  const none = empty(
    known ? "No worker has reported yet." : "The workers are unknown until Redis takes their reports.",
  );
  return card(
    "Workers",
    button("plain", "Reload code", reload, { disabled: !known }),
    workers.length ? table(columns, workers, (one) => one.id) : none,
  );
}

export function overviewView(parameters, page) {
  const range = () => RANGES.find(([seconds]) => seconds === Number(parameters.range))?.[0] ?? 300;
  const charts = CHARTS.map((options) => chart(options, page.draw));
  const choice = ([seconds, title]) =>
    button("", title, () => page.amend({ range: seconds }), { "aria-pressed": String(range() === seconds) });
  return {
    draw() {
      const seen = live.overview;
      if (!seen) return empty("Loading…");
      const [tone, headline] = live.error
        ? ["", "The state is unknown"]
        : [TONES[seen.health.level], seen.health.headline];
      return [
        h(
          "div.heading",
          h(`h1.verdict.${tone}`, headline),
          h("div.choices", { role: "group", "aria-label": "Time range" }, RANGES.map(choice)),
        ),
        warnings(seen),
        tiles(seen),
        h(
          "div.charts",
          charts.map((draw) => draw(live.samples, range(), samplesNow())),
        ),
        ...canaryCard(seen),
        consumersCard(seen),
        lineCards(seen),
        ...webhooksCard(seen),
        workersCard(seen),
      ];
    },
  };
}
