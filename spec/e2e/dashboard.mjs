// An operator at the dashboard, for dashboard_spec.lua. Usage: node dashboard.mjs WORKER_URL...

import assert from "node:assert/strict";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { createServer, request } from "node:http";
import { createRequire } from "node:module";
import { resolve } from "node:path";

const { chromium } = createRequire(resolve("build/tools/browser/package.json"))("playwright-core");
const workers = process.argv.slice(2);

// A load balancer that takes the workers in turn, under a path prefix.
const PREFIX = "/ops/shop";
let turn = 0;
const balancer = createServer((asked, answer) => {
  if (!asked.url.startsWith(`${PREFIX}/`)) return answer.writeHead(404).end();
  const { method, headers } = asked;
  const target = workers[turn++ % workers.length] + asked.url.slice(PREFIX.length);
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
const page = await browser.newPage();
page.setDefaultTimeout(40_000);
// The page looks at once when its tab comes into view, which spares each wait here the two seconds between looks.
await page.addInitScript(() => setInterval(() => document.dispatchEvent(new Event("visibilitychange")), 400));

const faults = [];
page.on("pageerror", (error) => faults.push(error.stack));
page.on("console", (line) => /Content Security Policy|Trusted/.test(line.text()) && faults.push(line.text()));
page.on("request", (request) => request.url().startsWith(url) || faults.push(`asked for ${request.url()}`));

const sees = (text, within = page) => within.getByText(text).first().waitFor();
const click = (name, within = page, role = "button") => within.getByRole(role, { name, exact: true }).click();
const keys = async (...names) => {
  for (const name of names) await page.keyboard.press(name);
};
const dialog = page.getByRole("dialog");
const row = (text) => page.locator("tbody tr", { hasText: text });
const rows = (amount) => page.waitForFunction((n) => document.querySelectorAll("main tbody tr").length === n, amount);
const headline = (text) => sees(text, page.locator("h1"));
const tile = (title, value) => page.locator(".tile", { hasText: new RegExp(`^${title}${value}\\D`) }).waitFor();
const gone = (locator) => locator.waitFor({ state: "detached" });
const visit = (address) => page.evaluate((hash) => (location.hash = hash), `#/${address}`);

/** Has dashboard_spec.lua do something to the app or its servers. What follows waits for the page to show it. */
let orders = 0;
const order = (name) => console.log(`order ${++orders}: ${name}`);

/** What another operator or a sender does meanwhile. */
async function api(method, path, body, headers) {
  const reply = await fetch(`${url}api/${path}`, {
    method,
    body: body?.constructor === Object ? JSON.stringify(body) : body,
    headers: { Authorization: `Bearer ${process.env.TOKEN}`, ...headers },
  });
  assert(reply.ok, `${path}: ${reply.status}`);
  return reply.json();
}

async function signIn() {
  for (const token of ["wrong", process.env.TOKEN]) {
    await dialog.getByLabel("Token").fill(token);
    await keys("Enter");
    await sees(token === "wrong" ? "That token was refused" : "Working, with 127 failures to look at");
  }
}

async function openFailure(id) {
  await page.getByLabel("Look up a message id").fill(id);
  await keys("Enter");
  await page.getByRole("heading", { name: id, exact: true }).waitFor();
  await page.locator("section", { hasText: "Failure records" }).getByRole("link").click();
  await sees("Finished steps");
}

async function readMessagesAsText() {
  await openFailure("<a>#1/2");
  await sees('"note": "</pre><i>x</i>"');
  await sees('"big": 1234567890123456789');
  await sees("<s>");
  assert.equal(await page.locator("main :is(i, u, s, a:not([href]))").count(), 0);
  await openFailure("binary");
  await sees("ff 00 3c 62 3e");
  await openFailure("bank-7");
  await sees("Attempt 2");
  await sees('{"shelf":7}');
}

async function fitNarrowScreen() {
  const wide = page.viewportSize();
  await page.setViewportSize({ width: 340, height: 700 });
  for (const [key, text] of [
    ["?", "Next row"],
    ["Escape", "Headers"],
    ["1", "Generation"],
    ["3", "later-2"],
    ["2", "5 causes"],
  ]) {
    await keys(key);
    await page.getByText(text).first().waitFor({ state: "attached" });
    if (key === "Escape") await dialog.waitFor({ state: "detached" });
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 340, `the view with ${text}`);
  }
  await page.setViewportSize(wide);
}

async function discardByKeyboard() {
  await sees("<img src=#> is no <b>address");
  await keys("/");
  await page.keyboard.insertText("ODD-");
  await row("odd-1").waitFor();
  await keys("Escape", "j", "x", "j", "x", "d");
  await sees("Discard 2 failures?");
  await keys("Enter"); // Cancel has the focus.
  await dialog.waitFor({ state: "detached" });
  await keys("d", "Tab", "Enter");
  await sees("Discarded 2 failures.");
  await rows(1);
}

async function keepThePlace() {
  await keys("2");
  await row("HTTP 503").getByRole("link").click();
  await click("Next");
  await sees("Page 2");
  assert.equal(await page.evaluate(() => scrollY), 0);
  const link = page.locator("tbody tr a").nth(40);
  const id = await link.innerText();
  await link.click();
  await sees("Finished steps");
  await page.getByRole("button", { name: "Replay", exact: true }).dblclick();
  await sees("Replay 1 failure?");
  assert.equal(await dialog.count(), 1);
  await page.goBack();
  await gone(dialog);
  await page.waitForFunction(() => scrollY > 500);
  await page.reload();
  await sees("Page 2");
  assert.equal(await link.innerText(), id);
}

async function actOnWhatIsNamed() {
  const tick = async (amount) => {
    for (let index = 0; index < amount; index++) await page.locator("tbody input").nth(index).check();
  };
  await tick(3);
  await click("Next");
  await sees("Page 3");
  await rows(20);
  assert(await page.getByRole("button", { name: "Next" }).isDisabled());
  await tick(2);
  await keys("d");
  await sees("Discard 5 failures?");
  await click("Discard", dialog);
  await sees("Discarded 5 failures.");
  await sees("115 failures");

  await page.getByLabel("Search failures").fill("bank-12");
  await click("Discard shown");
  const shown = await page.locator("main tbody tr a").allInnerTexts();
  assert(shown.length < 3);
  assert.equal(await dialog.locator("pre").innerText(), shown.join("\n"));
  await click("Cancel", dialog);
  await page.getByLabel("Search failures").fill("");
}

async function replayInVain() {
  await click("Replay group");
  await click("Replay", dialog);
  await sees("Replayed 115 failures.");
  await page.locator(".heading", { hasText: /115 failures · first/ }).waitFor();
  await page.locator(".toast", { hasText: "115" }).getByRole("button").click();
}

async function reloadAndMend() {
  await keys("1");
  order("break the code");
  await headline("The last reload failed");
  await click("Reload code");
  await click("Reload", dialog);
  await sees("Reloaded 0 of 2 workers.");
  assert.equal(await page.locator(".toast p", { hasText: "kept its code" }).count(), 2);
  order("mend the code");
  await headline("Working, with");
  assert.equal(await page.getByText("Reload failed", { exact: true }).count(), 0);
}

async function followAnotherOperator() {
  const [record] = (await api("GET", "failures?q=bank-&limit=1")).failures;
  await visit(`failure?ref=${record.ref}`);
  await click("Discard");
  await sees("will never be handled", dialog);
  await api("POST", "jobs", { action: "replay", refs: [record.ref] });
  await headline("Success");
  await click("Discard", dialog);
  await sees("it has changed meanwhile");
  assert.equal(await page.getByText("Its handler failed").count(), 0);
  await click("Discard");
  await sees("have been handled, and that stands", dialog);
  await click("Cancel", dialog);
}

async function replayGroup() {
  await keys("2");
  await row("HTTP 503").getByRole("link").click();
  await click("Replay group");
  await sees("Replay 114 failures?");
  await click("Replay", dialog);
  await sees("Replayed 114 failures.");
  await sees("Nothing has this cause now");
}

async function settleUncertainSteps() {
  await visit("failures?q=uncertain");
  await page.locator("tbody input").nth(1).waitFor();
  await page.getByLabel("Select this page").check();
  await click("Replay selected");
  await dialog.getByRole("group", { name: "Step charge" }).getByLabel("It happened").check();
  await click("Replay", dialog); // It does not go on without an answer for each step.
  await dialog.getByRole("group", { name: "Step refund" }).getByLabel("I do not know").check();
  await click("Replay", dialog);
  await sees('step "refund" is uncertain', page.locator(".toast"));
  await openFailure("unsure-1");
  await headline("Success");
}

async function cancelAndPause() {
  await keys("3");
  await click("Cancel later-1");
  await click("Cancel the send", dialog);
  await gone(row("later-1"));
  await keys("1");
  await click("Pause archive");
  await sees("Paused", row("archive"));
  // The replays show in the chart: its line leaves the floor, which is at 100.
  await page.waitForFunction(() => /,\d?\d\.\d/.test(document.querySelector(".chart .trace.info").getAttribute("d")));
}

async function nameEachOutage() {
  await api("POST", "send/order.created", { trouble: "wait" });
  await tile("Retrying", 1);
  await tile("Outbox", 0);
  for (const [trouble, words, unknown] of [
    ["fill Redis", "Redis is full"],
    ["cut Redis", "Redis is away", "Running"],
    ["cut RabbitMQ", "RabbitMQ is away", "Queued"],
  ]) {
    order(trouble);
    await headline(words);
    await sees(words, page.getByRole("alert"));
    if (unknown) for (const title of [unknown, "Retrying"]) await tile(title, "–");
    order("restore");
    await headline("archive is paused");
  }
  order("stop");
  await headline("The state is unknown");
  await sees("No news from the worker.", page.getByRole("alert"));
}

const STORY = [
  signIn,
  readMessagesAsText,
  fitNarrowScreen,
  discardByKeyboard,
  keepThePlace,
  actOnWhatIsNamed,
  replayInVain,
  reloadAndMend,
  followAnotherOperator,
  replayGroup,
  settleUncertainSteps,
  cancelAndPause,
  nameEachOutage,
];

try {
  await page.goto(url);
  for (const part of STORY) {
    await part();
    console.error(`${part.name} ended at ${Math.round(performance.now())} ms`);
    // Notices would cover the buttons at the foot of the page.
    await page.evaluate(() => document.querySelectorAll(".toast button").forEach((one) => one.click()));
  }
  assert.deepEqual(faults, []);
} catch (error) {
  console.error(await page.locator("body").innerText(), faults, error);
  process.exitCode = 1;
} finally {
  await browser.close();
  balancer.close().closeAllConnections();
}
