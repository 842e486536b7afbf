// The failed store: groups by cause, the records of one group or status, search, and acting on many at once.

import { get } from "./api.js";
import { h } from "./dom.js";
import { count, firstLine, number, relative, visible } from "./format.js";
import { exactly, triageButtons } from "./jobs.js";
import { live } from "./live.js";
import { pager } from "./pager.js";
import { selection } from "./selection.js";
import { badge, button, card, empty, heading, link, statusBadge, table, when } from "./widgets.js";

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
    committed: group.stage === "write",
    uncertain: async () => (await get("failures", { cause: group.cause })).failures,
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

function recordsCard(records, selected, q) {
  const rows = records.rows;
  const chosen = selected.rows();
  const columns = [
    [selected.box("Select this page", rows), "pick", (one) => selected.box(`Select ${one.id}`, [one])],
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
    h(
      "div.actions.chosen",
      triageButtons({ ...exactly(chosen), label: "selected", lead: true, then: selected.clear }),
      button("quiet", "Clear", selected.clear),
    );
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

export function failuresView(parameters, page) {
  const { status = "failed", cause } = parameters;
  const records = pager("failures", parameters, page, () => ({ status, cause }));
  const selected = () => selection(JSON.stringify([status, cause, parameters.q]), (one) => one.ref, page.draw);
  const listsRecords = () => cause || parameters.q || status !== "failed";
  let groups;

  async function load() {
    const asked = parameters.q;
    const found = status === "failed" && (await get("causes", cause ? { cause } : { q: asked, limit: MOST_GROUPS }));
    if (asked !== parameters.q) return;
    groups = found;
    page.draw();
    if (listsRecords()) await records.load();
  }

  /** A search narrows what the group's buttons act on to the rows that it shows. */
  function leadButtons(group) {
    const lead = !selected().rows().length;
    if (!parameters.q) return groupButtons(group, { label: "group", lead });
    return records.rows?.length > 0 && triageButtons({ ...exactly(records.rows), label: "shown", lead });
  }

  function top() {
    const group = groups?.causes?.[0];
    const box = records.searchBox("Search failures", "Search by id, error or consumer");
    const replaying = live.overview?.failed?.replaying;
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
        group ? h("span.error", visible(group.error)) : groups ? "Nothing has this cause now" : "…",
        about ??
          (replaying > 0 && `${count(replaying, "replay")} under way. Any that fails in this way shows here again.`),
        group && leadButtons(group),
      ),
      h("div.toolbar", box),
    ];
  }

  /** The searched id's records that this listing leaves out. */
  const elsewhere = () =>
    records.rows &&
    records.first.elsewhere.map((one) =>
      h(
        "div.banner.info",
        h("span", statusBadge(one.status), ` ${visible(one.id)} of ${one.consumer ?? one.route} is not in this list.`),
        h("a", { href: link("failure", { ref: one.ref }) }, "Open its record"),
      ),
    );

  function content() {
    const grouped = !cause && groups?.total > 0 && groupsCard(groups, parameters.q);
    if (listsRecords())
      return [h("div.stack", elsewhere()), grouped, records.rows && recordsCard(records, selected(), parameters.q)];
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
    // Rows must not move under the pointer of an operator who is ticking them.
    holds: () => selected().rows().length > 0,
  };
}
