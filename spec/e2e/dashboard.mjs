// An operator at the dashboard, for dashboard_spec.lua. Usage: node dashboard.mjs STORY URL

import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { createRequire } from "node:module";
import { resolve } from "node:path";

const { chromium } = createRequire(resolve("build/tools/browser/package.json"))("playwright-core");
const [story, url] = process.argv.slice(2);

const executablePath = process.env.PATH.split(":")
  .map((folder) => `${folder}/chromium`)
  .find(existsSync);
assert(executablePath, "chromium is not on the PATH");
const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
const page = await browser.newPage();
page.setDefaultTimeout(40_000);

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

async function signIn() {
  for (const token of ["wrong", process.env.TOKEN]) {
    await dialog.getByLabel("Token").fill(token);
    await keys("Enter");
    await sees(token === "wrong" ? "That token was refused" : "Working, with 126 failures to look at");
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
    ["2", "4 causes"],
  ]) {
    await keys(key);
    await page.getByText(text).first().waitFor({ state: "attached" });
    if (key === "Escape") await dialog.waitFor({ state: "detached" });
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 340, `the view with ${text}`);
  }
  await page.setViewportSize(wide);
}

async function discardByKeyboard() {
  await sees("<img src=x> is no <b>address</b>");
  await keys("/");
  await page.keyboard.insertText("ODD-");
  await row("odd-1").waitFor();
  await keys("Escape", "j", "x", "j", "x", "d");
  await sees("Discard 2 failures?");
  await keys("Enter"); // Cancel has the focus.
  await dialog.waitFor({ state: "detached" });
  await keys("d", "Tab", "Enter");
  await sees("Discarded 2 failures.");
  await page.waitForFunction(() => document.querySelectorAll("tbody tr").length === 1);
}

async function replayGroup() {
  await keys("1");
  await click("Reload code");
  await click("Reload", dialog);
  await sees("Reloaded 1 worker.");
  await keys("2");
  await row("HTTP 503").getByRole("link").click();
  for (const number of [2, 3]) {
    await click("Next");
    await sees(`Page ${number}`);
  }
  await page.waitForFunction(() => document.querySelectorAll("tbody tr").length === 20);
  await click("Replay group");
  await sees("Replay 120 failures?");
  await click("Replay", dialog);
  await sees("Replayed 120 failures.");
  await sees("No failures of this cause are left");
}

async function settleUncertainStep() {
  await openFailure("unsure-1");
  await click("Replay");
  await click("Replay", dialog);
  await sees("What happened?", dialog); // It does not go on without an answer.
  await dialog.getByLabel("It happened").check();
  await click("Replay", dialog);
  await sees("Success", page.getByRole("heading", { level: 1 }));
}

const STORIES = {
  async triage() {
    await signIn();
    await readMessagesAsText();
    await fitNarrowScreen();
    await discardByKeyboard();
    await replayGroup();
    await settleUncertainStep();
    await keys("3");
    await click("Cancel later-1");
    await click("Cancel the send", dialog);
    await row("later-1").waitFor({ state: "detached" });
    await keys("1");
    await click("Pause archive");
    await sees("Paused", row("archive"));
    // The replays show in the chart: its line leaves the floor, which is at 100.
    await page.waitForFunction(() => /,\d?\d\.\d/.test(document.querySelector(".chart .trace.info").getAttribute("d")));
  },

  async outage() {
    await sees("Everything is working");
    console.log("saw it working");
    await sees("Redis is away.", page.getByRole("alert"));
    await sees("Unknown", row("billing"));
    console.log("saw it away");
    await sees("Everything is working");
    console.log("saw it back");
    await sees("No news from the worker.", page.getByRole("alert"));
  },
};

try {
  await page.goto(url);
  await STORIES[story]();
  assert.deepEqual(faults, []);
} catch (error) {
  console.error(await page.locator("body").innerText(), faults, error);
  process.exitCode = 1;
} finally {
  await browser.close();
}
