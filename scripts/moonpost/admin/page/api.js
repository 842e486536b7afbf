// Calls the worker's JSON API, and asks for the token when the worker wants one.

import { ask } from "./dialog.js";
import { h } from "./dom.js";

const READ_MILLISECONDS = 12_000;
let asking;

async function askForToken() {
  const answer = await ask({
    title: "Enter the admin token",
    content: [
      sessionStorage.token
        ? h("p.bad-text", "That token was refused.")
        : h("p", "This worker needs its MOONPOST_ADMIN_TOKEN. It is kept until you close this tab."),
      h(
        "label.field",
        "Token",
        h("input", { name: "token", type: "password", required: true, pattern: "[ -~]+", autofocus: true }),
      ),
    ],
    confirm: "Sign in",
    forced: true,
  });
  if (answer) sessionStorage.token = answer.get("token").trim();
  asking = undefined;
}

/** Gives the response, or throws an error whose message is for people. */
export async function request(method, path, body) {
  for (;;) {
    await asking;
    const token = sessionStorage.token;
    const response = await fetch(path, {
      method,
      body: body instanceof Blob ? body : body && JSON.stringify(body),
      headers: token ? { Authorization: `Bearer ${token}` } : {},
      signal: method === "GET" ? AbortSignal.timeout(READ_MILLISECONDS) : undefined,
    }).catch(() => Promise.reject(new Error("this worker does not answer")));
    if (response.ok) return response;
    if (response.status !== 401) {
      const { error } = await response.json().catch(() => ({}));
      throw Object.assign(new Error(error?.message ?? `HTTP status ${response.status}`), { code: error?.code });
    }
    if (token === sessionStorage.token) asking ??= askForToken();
  }
}

// Headers and steps' results may hold integers that a JavaScript number would round.
const exact = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) && context ? JSON.rawJSON(context.source) : value;

export const call = async (method, path, body) => JSON.parse(await (await request(method, path, body)).text(), exact);

export const get = (name, parameters = {}) =>
  call("GET", `api/${name}?${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value))}`);
