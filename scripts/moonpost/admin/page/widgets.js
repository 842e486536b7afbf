// The pieces that several views are made of.

import { h } from "./dom.js";
import { dateTime, relative, visible } from "./format.js";

const STATUS = {
  failed: ["bad", "Failed"],
  replaying: ["info", "Replaying"],
  success: ["good", "Success"],
  done: ["good", "Done"],
  running: ["info", "Running"],
  retrying: ["warn", "Retrying"],
  waiting: ["warn", "Waiting"],
  parked: ["info", "Parked"],
  deferred: ["info", "Deferred"],
  lost: ["bad", "Lost"],
};

export const badge = (tone, text) => h(`span.badge.${tone}`, text);
export const statusBadge = (status) => badge(...(STATUS[status] ?? ["", status]));
export const button = (kind, text, onclick, more) => h(`button.${kind}`, { type: "button", onclick, ...more }, text);
export const empty = (title, text) => h("div.empty", h("strong", title), text && h("p", text));
export const when = (at) => h("time", { title: dateTime(at) }, relative(at));

/** The address of a view. */
export function link(view, parameters = {}) {
  const query = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)));
  return `#/${view}${query && "?"}${query}`;
}

export const heading = (title, below, ...actions) =>
  h("div.heading", h("div", h("h1", title), below && h("p.muted", below)), h("div.actions", actions));

export const card = (title, actions, ...content) =>
  h("section.card", h("div.card-head", h("h2", title), h("div.actions", actions)), content);

export const facts = (pairs) =>
  h(
    "dl",
    pairs.filter(([, value]) => value || value === 0).map(([name, value]) => [h("dt", name), h("dd", value)]),
  );

/** Columns are [title, class, cell]. On a narrow screen each row becomes a block, with the titles as labels. */
export function table(columns, rows, key) {
  const label = (title, kind) => (typeof title === "string" && !/main|act/.test(kind) ? title : undefined);
  const cells = (row) =>
    columns.map(([title, kind, cell]) => h(`td.${kind}`, { "data-label": label(title, kind) }, cell(row)));
  const titles = columns.map(([title, kind]) =>
    h(`th.${kind}`, { scope: "col" }, kind === "act" ? h("span.unseen", title) : title),
  );
  return h(
    "table",
    h("thead", h("tr", titles)),
    h(
      "tbody",
      rows.map((row) => h("tr", { "data-key": key?.(row) }, cells(row))),
    ),
  );
}

export const attempts = (errors) =>
  h(
    "ol.entries",
    errors.map((one) =>
      h(
        "li",
        h("div", h("strong", `Attempt ${one.attempt}`), " ", h("span.muted", dateTime(one.at))),
        h("pre", visible(one.error)),
      ),
    ),
  );

export const steps = ({ steps: results, step_order: order }) =>
  h(
    "ol.entries",
    order.map((name) =>
      h(
        "li",
        h("div", h("strong", name), " ", badge("good", "Finished")),
        results[name] !== null && h("pre", JSON.stringify(results[name])),
      ),
    ),
  );
