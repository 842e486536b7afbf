// The keys that wait and the messages that defer, as cards of the overview and as facts of a trace.

import { call } from "./api.js";
import { ask, attempt, notify } from "./dialog.js";
import { h } from "./dom.js";
import { count, firstLine, number, span, visible } from "./format.js";
import { changed } from "./live.js";
import { badge, button, card, link, table } from "./widgets.js";

async function release({ key, held_by: failure, release: path }) {
  const content = [
    h("pre", visible(key)),
    h(
      "p",
      `Its next messages run without ${visible(failure.id ?? "the one that failed")}. A later replay of that one comes after them.`,
    ),
  ];
  if (!(await ask({ title: "Let this key go on?", content, confirm: "Release the key", danger: true }))) return;
  await attempt("release the key", async () => {
    await call("POST", path);
    notify(`Released ${visible(key)}.`);
  });
  changed();
}

const holder = ({ ref, id }) => h("a", { href: link("failure", { ref }) }, visible(id ?? "a failure"));

function state({ owner, held_by: failure }) {
  if (owner.removed) return badge("bad", "Its consumer is gone");
  if (!failure) return badge("info", "Waiting its turn");
  return [badge("bad", "Held"), " by ", holder(failure), h("small.error", visible(firstLine(failure.error ?? "")))];
}

const LINES = [
  ["Key", "main", (one) => [h("strong", visible(one.key) || "No key"), h("small", one.owner.consumer ?? "sends")]],
  ["State", "", state],
  ["Parked", "number", (one) => number(one.length)],
  [
    "Actions",
    "act",
    (one) => one.release && button("plain", "Release", () => release(one), { "aria-label": `Release ${one.key}` }),
  ],
];

const DEFERRED = [
  [
    "Message",
    "main",
    (one) => [h("a", { href: link("trace", { id: one.id }) }, visible(one.id)), h("small.error", visible(one.reason))],
  ],
  ["Consumer", "tight", (one) => one.consumer],
  ["Times", "number", (one) => number(one.count)],
  ["For", "number", (one) => span(one.age)],
];

export function lineCards({ consumers, lines = [], deferred = [] }) {
  const rows = lines.flatMap((owner) => owner.lines.map((line) => ({ ...line, owner })));
  const sum = (list, field) => list.reduce((total, one) => total + (one[field] ?? 0), 0);
  const full = consumers.filter((one) => one.full).map((one) => badge("bad", `${one.name} is at max_parked`));
  const parked = `${count(sum(lines, "parked"), "message")} parked for ${count(sum(lines, "keys"), "key")}`;
  return [
    rows.length > 0 &&
      card(
        "Longest lines",
        [full, h("span.muted", parked)],
        table(LINES, rows, (one) => `${one.owner.consumer} ${one.key}`),
      ),
    deferred.length > 0 &&
      card(
        "Longest deferred",
        h("span.muted", `${count(sum(consumers, "deferred"), "message")} in all`),
        table(DEFERRED, deferred),
      ),
  ];
}

/** For what a trace knows of one consumer. */
export const lineFacts = ({ line, deferred }) => [
  ["Key", line && `${visible(line.key)}, whose line has ${count(line.length, "message")}`],
  ["Key held by", line?.held_by && holder(line.held_by)],
  ["Deferred", deferred && `${count(deferred.count, "time")} in ${span(deferred.age)}: ${visible(deferred.reason)}`],
];
