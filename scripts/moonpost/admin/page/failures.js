// The failed store: groups by cause, the records of one group or status, search, and acting on many at once.

import { get } from "./api.js";
import { h } from "./dom.js";
import { count, firstLine, number, relative, visible } from "./format.js";
import { triageButtons } from "./jobs.js";
import { live } from "./live.js";
import { pager } from "./pager.js";
import { badge, card, empty, heading, link, statusBadge, table, when } from "./widgets.js";

const TYPING_MILLISECONDS = 250;
const MOST_GROUPS = 100;
const TABS = [
  ["failed", "Failed"],
  ["replaying", "Replaying"],
  ["success", "Recovered"],
];
const STAGES = { write: "refused write", publish: "not published", check: "no receipt" };

const owner = (name, stage) => [name, STAGES[stage] && ` · ${STAGES[stage]}`];

/** `before` keeps the job to what the operator has seen and confirmed. */
const groupButtons = (group, more) =>
  triageButtons({
    which: { cause: group.cause, before: group.last_at },
    amount: group.count,
    about: `${group.owner}: ${visible(group.error)}`,
    replayable: group.stage !== "write",
    uncertain: async () =>
      (await get("failures", { cause: group.cause })).failures.find((one) => one.uncertain)?.uncertain,
    ...more,
  });

function groupsCard({ causes, total, count: amount, last_at: before }, searched) {
  const title = (one) =>
    h("a.error", { href: link("failures", { cause: one.cause }) }, visible(one.error) || "(no error text)");
  const columns = [
    ["Cause", "main", (one) => [title(one), h("small", owner(one.owner, one.stage))]],
    ["Count", "number", (one) => h("strong", number(one.count))],
    ["First", "number", (one) => when(one.first_at)],
    ["Last", "number", (one) => when(one.last_at)],
    ["Actions", "act", (one) => groupButtons(one)],
  ];
  const all =
    !searched &&
    total > 1 &&
    triageButtons({ which: { all: true, before }, amount, label: "all", about: "Every cause" });
  const rest =
    total > causes.length &&
    h("div.card-foot.muted", `The largest ${causes.length} of ${number(total)} causes. Search to find the others.`);
  return card(
    count(total, "cause"),
    all,
    table(columns, causes, (one) => one.cause),
    rest,
  );
}

function recordsCard(records, selected, { status, q }, page) {
  const rows = records.rows;
  const chosen = rows.filter((one) => selected.has(one.ref));
  const box = (label, some) => {
    const onchange = ({ target }) => {
      some.forEach((one) => (target.checked ? selected.add(one.ref) : selected.delete(one.ref)));
      page.draw();
    };
    return h("input", {
      type: "checkbox",
      "aria-label": label,
      checked: some.every((one) => selected.has(one.ref)),
      onchange,
    });
  };
  const columns = [
    [box("Select this page", rows), "pick", (one) => box(`Select ${one.id}`, [one])],
    [
      "Message",
      "main",
      (one) => [
        h("a", { href: link("failure", { ref: one.ref }) }, visible(one.id) || "(no id)"),
        h("small.error", visible(firstLine(one.error))),
      ],
    ],
    ["Consumer or route", "tight", (one) => owner(one.consumer ?? one.route, one.stage)],
    ["Status", "", (one) => (one.uncertain ? badge("warn", "Uncertain") : statusBadge(one.status))],
    ["Failed", "number", (one) => when(one.failed_at)],
  ];
  const actions =
    chosen.length > 0 &&
    triageButtons({
      which: { refs: chosen.map((one) => one.ref) },
      amount: chosen.length,
      label: "selected",
      replayable: status !== "success",
      uncertain: chosen.find((one) => one.uncertain)?.uncertain,
      lead: true,
      then: () => (selected.clear(), page.draw()),
    });
  const searching =
    records.searching && h("div.card-foot.muted", `Searching… looked at ${count(records.scanned, "record")}`);
  const none =
    !searching &&
    empty(
      q ? "No message matches." : "There is nothing here.",
      q && "The search covers ids, errors, consumers and routing keys.",
    );
  return card(
    chosen.length ? `${chosen.length} selected` : "Messages",
    actions,
    rows.length ? table(columns, rows, (one) => one.ref) : none,
    searching,
    records.controls(),
  );
}

export function failuresView({ status = "failed", cause, q }, page) {
  const parameters = { status, cause, q };
  const records = pager("failures", parameters, page);
  const selected = new Set();
  const listsRecords = () => cause || parameters.q || status !== "failed";
  let groups, typing;

  async function load(fresh) {
    const asked = parameters.q;
    records.stop();
    const found = status === "failed" && (await get("causes", cause ? { cause } : { q: asked, limit: MOST_GROUPS }));
    if (asked !== parameters.q) return;
    groups = found;
    page.draw();
    if (listsRecords()) await records.load(fresh);
  }

  function search({ target }) {
    clearTimeout(typing);
    typing = setTimeout(() => {
      if (!page.isOpen()) return;
      parameters.q = target.value.trim();
      history.replaceState(null, "", link("failures", parameters));
      page.load(() => load(true));
    }, TYPING_MILLISECONDS);
  }

  function top() {
    const group = groups?.causes?.[0];
    const box = h("input", {
      id: "search",
      type: "search",
      value: q,
      placeholder: "Search by id, error or consumer",
      "aria-label": "Search failures",
      oninput: search,
    });
    const tab = ([name, title]) =>
      h(
        "a",
        { href: link("failures", { status: name }), "aria-current": name === status && "page" },
        title,
        h("span.count", number(live.overview?.failed?.[name])),
      );
    if (!cause)
      return [heading("Failures"), h("div.toolbar", h("nav.choices", { "aria-label": "Status" }, TABS.map(tab)), box)];
    const about = group && [
      owner(group.owner, group.stage),
      ` · ${count(group.count, "failure")} · first ${relative(group.first_at)} · last ${relative(group.last_at)}`,
    ];
    return [
      h("a.back", { href: link("failures") }, "← All failures"),
      heading(
        group ? h("span.error", visible(group.error)) : groups ? "No failures of this cause are left" : "…",
        about,
        group && groupButtons(group, { label: "group", lead: true }),
      ),
      h("div.toolbar", box),
    ];
  }

  function content() {
    const grouped = !cause && groups?.total > 0 && groupsCard(groups, parameters.q);
    if (listsRecords()) return [grouped, records.rows && recordsCard(records, selected, parameters, page)];
    return (
      grouped ||
      (groups &&
        h(
          "div.card",
          empty("No failures", "A message that has used up its attempts, or was rejected, would be kept here."),
        ))
    );
  }

  return {
    load,
    draw: () => [top(), content()],
    // Rows that an operator reads, selects or searches hold still.
    get polls() {
      return !parameters.q && !cause && !selected.size;
    },
  };
}
