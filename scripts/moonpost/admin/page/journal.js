// One message's steps, waits and undos on a time line, which runs from the first of them to the last, or to now.

import { h } from "./dom.js";
import { count, dateTime, now, relative, span, visible } from "./format.js";
import { table } from "./widgets.js";

const KINDS = { step: "Step", undo: "Undo", sleep: "Sleep", wait: "Wait", gather: "Gather" };
const ENDINGS = {
  complete: "every item had ended",
  elapsed: "its time was up",
  overflow: "its replies were too large",
  woken: "an operator woke it",
  cancelled: "an operator cancelled it",
  undone: "an operator had it undone",
};

export const awaited = ({ events, key, items }) =>
  events ? `${events.join(" or ")} with key ${visible(key)}` : items === undefined ? "its time" : count(items, "item");

const isWait = ({ kind }) => kind !== "step" && kind !== "undo";
const end = (one) => one.ended_at ?? (isWait(one) ? now() : one.at);

function course(one) {
  const { result, event, ending, ends_at: until } = one;
  if (!isWait(one)) return [one.undoable && "has an undo ", result != null && h("code", JSON.stringify(result))];
  if (!ending) return `for ${awaited(one)}; ${until ? `ends ${relative(until)}` : "no timeout"}`;
  const why = event ? `${event.name} ${visible(event.id)} came` : ENDINGS[ending];
  return `for ${awaited(one)}; after ${span(end(one) - one.at)} ${why}`;
}

export function timeLine(journal) {
  const timed = journal.filter((one) => one.at);
  const [first, last] = [Math.min(...timed.map((one) => one.at)), Math.max(...timed.map(end))];
  const x = (at) => `${((100 * (at - first)) / (last - first || 1)).toFixed(1)}%`;
  const line = (tone, x1, x2) => h(`line.${tone}`, { x1, x2, y1: 8, y2: 8 });
  const tone = (one) => (one.kind === "undo" ? "bad" : !isWait(one) ? "good" : one.ending ? "info" : "warn");
  const bar = (one) =>
    h("svg", { "aria-hidden": "true" }, line("", 0, "100%"), one.at && line(tone(one), x(one.at), x(end(one))));
  const name = (one) => [`${KINDS[one.kind]} `, h("strong", visible(one.name)), h("small", course(one))];
  const columns = [
    ["So far", "main", name],
    [`Over ${span(last - first)}`, "course", bar],
    ["Time", "number", (one) => one.at && dateTime(one.at)],
  ];
  return table(columns, journal);
}
