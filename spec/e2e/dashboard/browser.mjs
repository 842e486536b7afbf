// Chromium at the dashboard of the workers whose URLs are the arguments, and the means to tell an operator's story.
// With SCREENSHOTS set to a folder, it leaves pictures there.

import assert from "node:assert/strict";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { createServer, request } from "node:http";
import { createRequire } from "node:module";
import { resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

const { chromium } = createRequire(resolve("build/tools/browser/package.json"))("playwright-core");
const workers = process.argv.slice(2);

// A load balancer that takes the workers in turn, under a path prefix.
let balanced = workers.length;
const PREFIX = "/ops/shop";
let [turn, underWay] = [0, 0];
const balancer = createServer((asked, answer) => {
  if (!asked.url.startsWith(`${PREFIX}/`)) return answer.writeHead(404).end();
  const { method, headers } = asked;
  underWay++;
  answer.on("close", () => underWay--);
  const target = workers[turn++ % balanced] + asked.url.slice(PREFIX.length);
  const passed = request(target, { method, headers, agent: false }, (reply) =>
    reply.pipe(answer.writeHead(reply.statusCode, reply.headers)),
  );
  asked.pipe(passed.on("error", () => answer.destroy()));
}).listen(0, "127.0.0.1");
await once(balancer, "listening");
const url = `http://127.0.0.1:${balancer.address().port}${PREFIX}/`;

const executablePath = process.env.PATH.split(":")
  .map((folder) => `${folder}/chromium`)
  .find(existsSync);
assert(executablePath, "chromium is not on the PATH");
const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
export const page = await browser.newPage();
page.setDefaultTimeout(30_000);
// The page looks at once when its tab comes into view, which spares each wait here the two seconds between looks.
await page.addInitScript(() => setInterval(() => document.dispatchEvent(new Event("visibilitychange")), 400));

const faults = [];
page.on("pageerror", (error) => faults.push(error.stack));
page.on("console", (line) => /Content Security Policy|Trusted/.test(line.text()) && faults.push(line.text()));
page.on("request", (request) => request.url().startsWith(url) || faults.push(`asked for ${request.url()}`));

export const sees = (text, within = page) => within.getByText(text).first().waitFor();
export const click = (name, within = page, role = "button") => within.getByRole(role, { name, exact: true }).click();
export const keys = async (...names) => {
  for (const name of names) await page.keyboard.press(name);
};
export const dialog = page.getByRole("dialog");
export const row = (text) => page.locator("tbody tr", { hasText: text });
export const rows = (amount) =>
  page.waitForFunction((n) => document.querySelectorAll("main tbody tr").length === n, amount);
export const headline = (text) => sees(text, page.locator("h1"));
export const tile = (title, value) =>
  sees(new RegExp(`^${value}$`), page.locator(".tile", { hasText: new RegExp(`^${title}`) }).locator("strong"));
export const gone = (locator) => locator.waitFor({ state: "detached" });
export const visit = (address) => page.evaluate((hash) => (location.hash = hash), `#/${address}`);

export const picture = (name) =>
  process.env.SCREENSHOTS && page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}.png`, fullPage: true });

/** Has the spec do something to the app or its servers, and waits until it has. */
let orders = 0;
export async function order(name) {
  console.log(`order ${++orders}: ${name}`);
  while (!existsSync(`${process.env.DONE}/${orders}`)) await sleep(20);
}

/** Leaves only the first so many workers behind the balancer. */
export async function balance(amount) {
  balanced = amount;
  while (underWay > 0) await sleep(5);
}

/** What another operator or a sender does meanwhile. */
export async function api(method, path, body, headers) {
  const reply = await fetch(`${url}api/${path}`, {
    method,
    body: body?.constructor === Object ? JSON.stringify(body) : body,
    headers: { Authorization: `Bearer ${process.env.TOKEN}`, ...headers },
  });
  assert(reply.ok, `${path}: ${reply.status}`);
  return reply.json();
}

export async function tell(story) {
  try {
    await page.goto(url);
    for (const part of story) {
      await part();
      await picture(part.name);
      console.error(`${part.name} ended at ${Math.round(performance.now())} ms`);
      // Notices would cover the buttons at the foot of the page.
      await page.evaluate(() => document.querySelectorAll(".toast button").forEach((one) => one.click()));
    }
    assert.deepEqual(faults, []);
    await order("end");
  } catch (error) {
    console.error(await page.locator("body").innerText(), faults, error);
    process.exitCode = 1;
  } finally {
    await browser.close();
    balancer.close().closeAllConnections();
  }
}
