// One failure in full: its error, its attempts, its finished steps, and the message.

import { get, request } from "./api.js";
import { attempt } from "./dialog.js";
import { h } from "./dom.js";
import { count, dateTime, hexDump, indented, number, visible } from "./format.js";
import { exactly, triageButtons } from "./jobs.js";
import { timeLine } from "./journal.js";
import { repairButtons, stackCard } from "./repair.js";
import { attempts, button, card, empty, facts, heading, link, statusBadge, steps } from "./widgets.js";

const DUMPED_BYTES = 4096;
const STAGES = {
  consume: "Its handler failed",
  write: "Redis refused a staged write; the message itself is committed",
  publish: "RabbitMQ refused to take it",
  check: "A consumer's receipt never came",
};
const STATES = { replaying: "It is on its way again", success: "It failed at first, and has since succeeded" };

const bytesOf = (text) => new TextEncoder().encode(text).length;

function fileName(id, { body, inflated, properties }, query) {
  const packed = inflated !== undefined && /gzip/i.test(properties.content_encoding);
  const ending = packed ? "gz" : body === undefined ? "bin" : /^\s*[[{]/.test(body) ? "json" : "txt";
  return `${id.replace(/[^\p{L}\p{N}_-]+/gu, "_").slice(0, 80) || "body"}${query && "-new"}.${ending}`;
}

const download = (path, query, name) =>
  attempt("download the body", async () => {
    const href = URL.createObjectURL(await (await request("GET", `api/${path}/body${query}`)).blob());
    h("a", { href, download: name }).click();
    URL.revokeObjectURL(href);
  });

function bodyCard(message, { id, path }, title = "Body", query = "") {
  const { body, body_base64: base64, body_size: size, inflated, inflated_size: inflatedSize } = message;
  if (size === undefined) return card("Body", [], empty("This record holds no copy of the message."));
  const text = inflated ?? body;
  const bytes = text === undefined && atob(base64).slice(0, DUMPED_BYTES);
  const shown = bytes ? bytes.length : bytesOf(text);
  const kind = [
    inflated !== undefined && `, ${number(inflatedSize)} unpacked`,
    bytes && ", not text",
    shown < (inflatedSize ?? size) && `; cut after the first ${number(shown)}`,
  ];
  const save = () => download(path, query, fileName(id, message, query));
  return card(
    title,
    [h("span.muted", count(size, "byte"), kind), button("plain", "Download", save)],
    h(
      text === undefined ? "pre.body.dump" : "pre.body",
      { tabindex: 0 },
      text === undefined ? hexDump(bytes) : visible(indented(text)),
    ),
  );
}

function valuesCard(title, values) {
  const pairs = Object.entries(values).map(([name, value]) => [
    visible(name),
    h("code", visible(typeof value === "string" ? value : JSON.stringify(value))),
  ]);
  return card(title, [], pairs.length ? facts(pairs) : h("p.none", "None."));
}

function content(failure, path) {
  const { headers, ...properties } = failure.properties;
  const buttons = triageButtons({ ...exactly([failure]), lead: true });
  const summary = facts([
    [failure.consumer ? "Consumer" : "Route", failure.consumer ?? failure.route],
    ["Routing key", failure.routing_key],
    ["First failed", dateTime(failure.first_failed_at)],
    ["Last failed", dateTime(failure.failed_at)],
    ["Release", failure.release],
    ["Attempts", failure.attempts],
    ["Replays", failure.round],
  ]);
  const uncertain = h(
    "span",
    h("strong", "Step ", h("code", failure.uncertain), " is uncertain."),
    " It began, and its outcome was never recorded. A replay will ask you what happened.",
  );
  const resent = h(
    "span",
    h("strong", `This id was sent again ${count(failure.resends, "time")} after it had failed.`),
    failure.replacement
      ? ` A new body came at ${dateTime(failure.replaced_at)}, and a replay uses that one.`
      : " It runs only when it is replayed.",
  );
  return [
    heading(
      [visible(failure.id), " ", statusBadge(failure.status)],
      STATES[failure.status] ?? STAGES[failure.stage],
      buttons,
      repairButtons(failure, path),
    ),
    h("div", failure.uncertain && h("div.banner.warn", uncertain)),
    h("div", failure.resends > 0 && h("div.banner.warn", resent)),
    h("div", failure.journal && card("Time line", [], timeLine(failure.journal))),
    h(
      "div.columns",
      h(
        "div.stack",
        card(
          "Error",
          failure.status === "failed" &&
            h("a", { href: link("failures", { cause: failure.cause }) }, "All with this cause"),
          h("pre.body", visible(failure.error)),
        ),
        stackCard(failure),
        failure.replacement &&
          bodyCard(failure.replacement, { id: failure.id, path }, "New body", "?which=replacement"),
        bodyCard(failure, { id: failure.id, path }, failure.replacement && "Original body"),
        failure.errors.length > 0 && card("Attempts", [], attempts(failure.errors)),
      ),
      h(
        "div.stack",
        card("Summary", h("a", { href: link("trace", { id: failure.id }) }, "Trace this id"), summary),
        !failure.journal &&
          card("Finished steps", [], Object.keys(failure.steps).length ? steps(failure) : h("p.none", "None.")),
        valuesCard("Headers", headers),
        valuesCard("Properties", properties),
      ),
    ),
  ];
}

export function failureView({ ref }) {
  const path = `failures/${encodeURIComponent(ref)}`;
  let failure;
  return {
    async load() {
      const unless = failure && `${failure.version}-${failure.resends}`;
      const fresh = await get(path, { unless }).catch((error) =>
        error.code === "missing" ? null : Promise.reject(error),
      );
      if (!fresh?.unchanged) failure = fresh;
    },
    draw: () => [
      h("a.back", { href: link("failures") }, "← All failures"),
      failure && content(failure, path),
      failure === null &&
        h("div.card", empty("This record is gone.", "It was discarded, or it recovered and has expired.")),
    ],
  };
}
