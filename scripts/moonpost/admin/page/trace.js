// All that is known of one message id.

import { get } from "./api.js";
import { cancelButton } from "./delayed.js";
import { h } from "./dom.js";
import { count, dateTime, firstLine, span, visible } from "./format.js";
import { timeLine } from "./journal.js";
import { lineFacts } from "./lines.js";
import { attempts, badge, card, empty, facts, heading, link, statusBadge, steps, table, when } from "./widgets.js";

const UNKNOWN =
  "It may still stand in a queue, where it leaves no trace; or it was handled before the dedupe window; or the id is misspelt. If another sender published it to a binding with a wildcard, give its routing key above.";
const PENDING = "The message is still in its queue, unless it was handled before the dedupe window.";

const FAILURES = [
  [
    "Consumer or route",
    "main",
    (one) => [
      h("a", { href: link("failure", { ref: one.ref }) }, one.consumer ?? one.route),
      h("small.error", visible(firstLine(one.error))),
    ],
  ],
  ["Status", "", (one) => statusBadge(one.status)],
  ["Failed", "number", (one) => when(one.failed_at)],
];
const RECEIPTS = [
  ["Route", "main", (one) => one.route],
  ["Received", "", (one) => one.received.join(", ")],
  ["Missing", "", (one) => one.missing.join(", ") || "none"],
];
const TIMELINE = [
  [
    "Event",
    "main",
    (one) => [
      h("strong", one.event),
      " ",
      one.consumer ?? one.route,
      one.detail && h("small.error", visible(one.detail)),
    ],
  ],
  ["Worker", "tight", (one) => one.worker],
  ["Time", "number", (one) => dateTime(one.at)],
];

const outboxColumns = (id) => [
  ["Bound for", "main", (one) => [one.route ?? one.queue, one.line && h("small", `key ${visible(one.line.key)}`)]],
  [
    "State",
    "",
    (one) =>
      one.delayed
        ? badge("info", "Delayed")
        : badge("warn", one.attempts ? `Refused ${count(one.attempts, "time")}` : "Waiting"),
  ],
  ["Due", "number", (one) => when(one.due_at)],
  [
    "Actions",
    "act",
    ({ route, delayed }) =>
      delayed && route && cancelButton({ route, id }, `api/delayed?${new URLSearchParams({ route, id })}`),
  ],
];

const consumerCard = (one) =>
  card(
    `Consumer ${one.consumer}`,
    statusBadge(one.status),
    facts([
      ["Routing key", one.routing_key],
      ["Failed attempts", one.attempts || undefined],
      ["Replays", one.round || undefined],
      ["Next attempt", one.retry_in && `in ${span(one.retry_in)}`],
      ["Uncertain step", one.uncertain],
      ["Or else", one.maybe_undone && "Undone or cancelled: each leaves only a done mark."],
      ["Being undone", one.undoing && visible(one.undoing)],
      ...lineFacts(one),
    ]),
    one.journal ? timeLine(one.journal) : steps(one),
    attempts(one.errors),
  );

const pendingCard = ({ consumer, routing_key: key }) =>
  card(
    `Consumer ${consumer}`,
    badge("warn", "Pending"),
    h("p.none", `It is bound to ${visible(key)} too, and has no trace of this message. `, PENDING),
  );

function keyForm(key, page) {
  const onsubmit = (event) => {
    event.preventDefault();
    page.go({ routing_key: new FormData(event.target).get("key").trim() });
  };
  const field = { name: "key", value: key, maxlength: 255, placeholder: "Routing key", "aria-label": "Routing key" };
  return h("form.actions", { onsubmit }, h("input", field), h("button.plain", "Look again"));
}

export function traceView({ id = "", routing_key: key }, page) {
  let seen;
  const section = (title, columns, rows) => rows.length > 0 && card(title, [], table(columns, rows));
  return {
    load: async () => (seen = await get("trace", { id, routing_key: key })),
    draw: () => [
      heading(visible(id), "What is known of this message id.", keyForm(key, page)),
      seen && [
        !seen.outbox_complete &&
          h("div.banner.warn", "The outbox is too large to search whole, so the message may also be waiting there."),
        !seen.known && h("div.card", empty("Nothing is known of this id.", UNKNOWN)),
        section("OpenTelemetry traces", [["Trace id", "main", (one) => h("code", one)]], seen.trace_ids),
        section("In the outbox", outboxColumns(id), seen.outbox),
        section("Failure records", FAILURES, seen.failures),
        seen.consumers.map(consumerCard),
        seen.pending.map(pendingCard),
        section("Receipts", RECEIPTS, seen.receipts),
        section("Timeline", TIMELINE, seen.timeline),
      ],
    ],
  };
}
