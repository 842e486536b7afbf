// The messages that sleep, wait for an event or gather; and one of them in full. Each can be woken, cancelled or undone.

import { call, get } from "./api.js";
import { ask, attempt, notify } from "./dialog.js";
import { h } from "./dom.js";
import { compact, count, dateTime, indented, relative, visible } from "./format.js";
import { awaited, timeLine } from "./journal.js";
import { changed, live } from "./live.js";
import { pager } from "./pager.js";
import { badge, button, card, empty, heading, link, table, when } from "./widgets.js";

const SHOWN_CHARACTERS = 65536;
const AGES = [
  ["", "Any age"],
  ["1h", "Over 1 h"],
  ["1d", "Over 1 d"],
];
const ACTIONS = {
  wake: [
    "Wake",
    "Woke",
    "Its wait ends now, as if the time were up: the handler goes on without the event or the rest.",
  ],
  undo: ["Undo", "Began to undo", "The undos of its finished steps are called, last first, and it then ends."],
  cancel: ["Cancel", "Cancelled", "It ends here. What its steps have done stays done."],
};

const path = (ref) => `waiting/${encodeURIComponent(ref)}`;

async function act(action, { ref, version, id, consumer, wait }) {
  const [verb, past, effect] = ACTIONS[action];
  const content = [h("pre", `${consumer}: ${visible(id)}, at ${visible(wait.name)}`), h("p", effect)];
  const question = { title: `${verb} this message?`, content, confirm: `${verb} it`, cancel: "Let it wait" };
  if (!(await ask({ ...question, danger: true }))) return;
  await attempt(action, async () => {
    await call("POST", `api/${path(ref)}/${action}?version=${version}`);
    notify(`${past} ${visible(id)}.`);
  });
  changed();
}

const buttons = (one) =>
  [!one.removed && "wake", !one.removed && one.undoable && "undo", "cancel"].filter(Boolean).map((action) => {
    const [verb] = ACTIONS[action];
    return button("plain", verb, () => act(action, one), { "aria-label": `${verb} ${one.id}` });
  });

const owner = (one) => [one.consumer, one.removed && [" ", badge("bad", "Gone")]];
const COLUMNS = [
  [
    "Message",
    "",
    (one) => [h("a", { href: link("waiter", { ref: one.ref, id: one.id }) }, visible(one.id)), h("small", owner(one))],
  ],
  ["Wait", "main", ({ wait }) => [visible(wait.name), h("small", `for ${awaited(wait)}`)]],
  ["Since", "number", ({ wait }) => [relative(wait.at), h("small", dateTime(wait.at))]],
  ["Ends", "number", ({ wait }) => (wait.ends_at ? when(wait.ends_at) : "never")],
  ["Actions", "act", buttons],
];

export function waitingView(parameters, page) {
  const list = pager("waiting", parameters, page, () => ({ event: parameters.event, older_than: parameters.age }));
  const choices = (name, label, options) =>
    h(
      "div.choices",
      { role: "group", "aria-label": label },
      options.map(([value, title]) =>
        button("", title, () => page.go({ [name]: value, after: undefined }), {
          "aria-pressed": String(value === (parameters[name] ?? "")),
        }),
      ),
    );
  const events = () => {
    const counts = new Map(parameters.event && [[parameters.event, 0]]);
    for (const one of live.overview?.workflows?.flatMap((own) => own.awaited) ?? [])
      for (const name of one.events) counts.set(name, (counts.get(name) ?? 0) + one.count);
    return [...counts].sort().map(([name, amount]) => [name, [name, h("span.count", compact(amount))]]);
  };
  const none = () =>
    list.searching
      ? empty("Looking…")
      : parameters.q || parameters.event || parameters.age
        ? empty("No waiting message matches")
        : empty("No message waits", "One whose handler sleeps, waits for an event or gathers would be here.");
  const oldestFirst = () => list.rows.toSorted((a, b) => a.wait.at - b.wait.at);
  return {
    load: list.load,
    draw: () => [
      heading("Waiting messages", "Each page is sorted by itself, oldest first."),
      h(
        "div.toolbar",
        choices("event", "Event", [["", "All"], ...events()]),
        choices("age", "Age", AGES),
        list.searchBox("Search waiting messages", "Search by id, wait, event or key"),
      ),
      list.rows &&
        h("div.card", list.rows.length ? table(COLUMNS, oldestFirst(), (one) => one.ref) : none(), list.controls()),
    ],
  };
}

export function waiterView({ ref, id = "" }) {
  let one;
  const trace = () => h("a", { href: link("trace", { id }) }, "Trace this id");
  return {
    load: async () =>
      (one = await get(path(ref)).catch((error) => (error.code === "missing" ? null : Promise.reject(error)))),
    draw: () => [
      h("a.back", { href: link("waiting") }, "← All waiting messages"),
      one && [
        heading(visible(one.id), ["It waits in consumer ", owner(one)], buttons(one)),
        card("Time line", [one.pending > 0 && `${count(one.pending, "item")} pending`, trace()], timeLine(one.journal)),
        one.body && card("Body", [], h("pre.body", visible(indented(one.body.slice(0, SHOWN_CHARACTERS))))),
      ],
      one === null && h("div.card", empty("It is not waiting now.", trace())),
    ],
  };
}
