// Questions that wait for the operator, and short notices that do not.

import { h, render } from "./dom.js";
import { button } from "./widgets.js";

const NOTICE_MILLISECONDS = 6000;
let fading;

/** Resolves to the form's data, or to undefined if the operator backs out or leaves, or has a question open. */
export function ask({ title, content, confirm, cancel = "Cancel", danger, forced }) {
  if (!forced && document.querySelector("dialog[open]")) return Promise.resolve();
  const back = !forced && button("plain", cancel, () => dialog.close(), { autofocus: Boolean(danger) });
  const actions = confirm
    ? [back, h(`button.${danger ? "danger" : "primary"}`, confirm)]
    : h("button.primary", "Close");
  const form = h("form", h("h2", title), content, h("div.actions", actions));
  const dialog = h("dialog", { "aria-label": title }, form);
  if (!danger && !form.querySelector("input")) form.querySelector(".primary").autofocus = true;
  document.body.append(dialog);
  dialog.showModal();
  if (!forced) addEventListener("hashchange", () => dialog.close(), { once: true });
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      resolve(new FormData(form));
      dialog.close();
    };
    dialog.oncancel = (event) => forced && event.preventDefault();
    dialog.onclose = () => {
      dialog.remove();
      resolve();
    };
  });
}

/** Bad news stays until it is dismissed. */
export function notify(text, bad) {
  const place = document.getElementById("notice");
  clearTimeout(fading);
  render(
    place,
    h(
      "div.toast",
      h(
        "div.line",
        h(bad ? "span.bad-text" : "span", text),
        button("quiet", "Dismiss", () => render(place)),
      ),
    ),
  );
  if (!bad) fading = setTimeout(() => render(place), NOTICE_MILLISECONDS);
}

/** Runs what a button does, and tells of its failure. */
export const attempt = (what, action) => action().catch((error) => notify(`Could not ${what}: ${error.message}`, true));
