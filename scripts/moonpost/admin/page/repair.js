// The tools for mending one failure: where it was raised, a replay with a corrected body, its undos, and a spec that meets it.

import { request } from "./api.js";
import { ask, attempt, notify } from "./dialog.js";
import { h } from "./dom.js";
import { visible } from "./format.js";
import { stepQuestions } from "./jobs.js";
import { changed } from "./live.js";
import { button, card } from "./widgets.js";

const read = async (path) => (await request("GET", `api/${path}`)).text();

function orderFor({ version }, answers) {
  const [step] = Object.values(answers);
  return new URLSearchParams({ version, ...(step && { step }) });
}

const edit = (failure, path) =>
  attempt("edit the body", async () => {
    const place = location.hash;
    const old = await read(`${path}/text`);
    const area = h("textarea", { rows: 16, spellcheck: "false", required: true, autofocus: true }, old);
    const [questions, answers] = stepQuestions([failure], 1);
    let refusal;
    while (place === location.hash) {
      const form = await ask({
        title: `Edit and replay ${visible(failure.id)}`,
        content: [
          h("p", "The original body stays in the record. Steps that have finished do not run again."),
          h("label.field", "Body", area),
          questions,
          refusal && h("p.bad-text", { role: "alert" }, `Not replayed: ${refusal}`),
        ],
        confirm: "Replay",
      });
      if (!form) return;
      // A text area ends each line with LF alone.
      const body = new Blob([old.includes("\r\n") ? area.value.replaceAll("\n", "\r\n") : area.value]);
      try {
        await request("POST", `api/${path}/replay?${orderFor(failure, answers(form))}`, body);
        notify("Replayed with the new body.");
        return changed();
      } catch (error) {
        refusal = error.message;
      }
    }
  });

const undo = (failure, path) =>
  attempt("undo", async () => {
    const [questions, answers] = stepQuestions([failure], 1);
    const effect = h(
      "p",
      "Nothing new runs. The undos of its finished steps are called, last first, and it then ends.",
    );
    const title = `Undo ${visible(failure.id)}?`;
    const form = await ask({ title, content: [effect, questions], confirm: "Undo it", danger: true });
    if (!form) return;
    await request("POST", `api/${path}/undo?${orderFor(failure, answers(form))}`);
    notify(`Began to undo ${visible(failure.id)}.`);
    changed();
  });

const writeSpec = (failure, path) =>
  attempt("write the spec", async () => {
    const source = await read(`${path}/spec`);
    const download = `${failure.consumer}_${failure.id}`.replace(/[^\w-]+/g, "_").slice(0, 80) + "_spec.lua";
    const wanted = await ask({
      title: "A spec for this failure",
      content: [
        h("p", "Save it in the app's ", h("code", "spec"), " folder, and run ", h("code", "moonpost test"), "."),
        h("textarea", { rows: 16, readonly: true, wrap: "off", "aria-label": "The spec" }, source),
      ],
      confirm: "Download",
      cancel: "Close",
    });
    if (!wanted) return;
    const href = URL.createObjectURL(new Blob([source]));
    h("a", { href, download }).click();
    URL.revokeObjectURL(href);
  });

export const repairButtons = (failure, path) => [
  failure.status === "failed" &&
    failure.body_size !== undefined &&
    button("plain", "Edit and replay", () => edit(failure, path)),
  failure.status === "failed" &&
    failure.journal?.some((one) => one.undoable) &&
    button("plain", "Undo", () => undo(failure, path)),
  failure.stage === "consume" && button("plain", "Write a spec", () => writeSpec(failure, path)),
];

export const stackCard = ({ stack }) =>
  stack.length > 0 && card("Stack", [], h("pre.body", stack.map(visible).join("\n")));
