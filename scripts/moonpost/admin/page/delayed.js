// The delayed sends, soonest first, each of which can be cancelled.

import { call } from "./api.js";
import { ask, attempt, notify } from "./dialog.js";
import { h } from "./dom.js";
import { dateTime, relative, visible } from "./format.js";
import { changed } from "./live.js";
import { pager } from "./pager.js";
import { button, empty, heading, link, table, when } from "./widgets.js";

/** `path` is the API's address of the send. */
export function cancelButton({ route, id }, path) {
  const cancel = async () => {
    const content = [
      h("pre", `${route}: ${visible(id)}`),
      h("p", "Every delayed send with this route and id is deleted, and will never be delivered."),
    ];
    if (
      !(await ask({ title: "Cancel this send?", content, confirm: "Cancel the send", cancel: "Keep it", danger: true }))
    )
      return;
    await attempt("cancel", async () => {
      await call("DELETE", path);
      notify(`Cancelled ${visible(id)}.`);
    });
    changed();
  };
  return button("plain.discard", "Cancel", cancel, { "aria-label": `Cancel ${id}` });
}

const COLUMNS = [
  [
    "Message",
    "main",
    (one) => [h("a", { href: link("trace", { id: one.id }) }, visible(one.id)), h("small.error", visible(one.preview))],
  ],
  ["Route", "tight", (one) => one.route],
  ["Accepted", "number", (one) => when(one.accepted_at)],
  ["Due", "number", (one) => [relative(one.due_at), h("small", dateTime(one.due_at))]],
  ["Actions", "act", (one) => cancelButton(one, one.cancel)],
];

export function delayedView(parameters, page) {
  const sends = pager("delayed", parameters, page);
  const none = () =>
    sends.searching
      ? empty("Looking through the outbox…")
      : parameters.q
        ? empty("No delayed send matches")
        : empty("No delayed sends", "A send with a delay or a time would wait here.");
  return {
    load: sends.load,
    draw: () => [
      heading("Delayed sends", "Soonest first. One can be cancelled until it falls due."),
      h("div.toolbar", sends.searchBox("Search delayed sends", "Search by id, route or body")),
      sends.rows &&
        h("div.card", sends.rows.length ? table(COLUMNS, sends.rows, (one) => one.cancel) : none(), sends.controls()),
    ],
  };
}
