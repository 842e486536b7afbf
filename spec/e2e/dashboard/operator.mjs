// An operator who looks into failures and mends them, for operator_spec.lua.

import assert from "node:assert/strict";
import { api, balance, click, dialog, gone, headline, keys, order, page, picture } from "./browser.mjs";
import { row, rows, sees, tell, tile, visit } from "./browser.mjs";

async function signIn() {
  for (const token of ["wrong", process.env.TOKEN]) {
    await dialog.getByLabel("Token").fill(token);
    await keys("Enter");
    await sees(token === "wrong" ? "That token was refused" : "Working, with 130 failures to look at");
  }
}

async function lookUp(id) {
  await page.getByLabel("Look up a message id").fill(id);
  await keys("Enter");
  await page.getByRole("heading", { name: id, exact: true }).waitFor();
}

async function openFailure(id) {
  await lookUp(id);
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
  await openFailure("packed/csv");
  await sees("item;price tea;10.50");
  const saved = page.waitForEvent("download");
  await click("Download");
  assert.equal((await saved).suggestedFilename(), "packed_csv.gz");
  await openFailure("torn");
  await sees('{"price":10.50,"no');
  await openFailure("packed-long");
  await sees('{"price":10.50,');
  await sees("cut after the first 65,536");
  await picture("body");
  await openFailure("bank-7");
  await sees("Attempt 2");
  await sees('{"shelf":7}');
  const steps = page.locator("section", { hasText: "Finished steps" }).locator("li strong");
  assert.deepEqual(await steps.allInnerTexts(), ["reserve", "pack"]);
}

async function fitNarrowScreen() {
  const wide = page.viewportSize();
  await page.setViewportSize({ width: 340, height: 700 });
  for (const [key, text] of [
    ["?", "Next row"],
    ["Escape", "Headers"],
    ["1", "Generation"],
    ["3", "Page 1"],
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
  await sees("is no <b>Überweisung");
  await keys("/");
  await page.keyboard.insertText("überWeisung");
  await row("odd-1").waitFor();
  await sees("1 cause");
  await keys("Escape", "j", "j", "x", "j", "x", "d");
  await sees("Discard 2 failures?");
  await keys("Enter"); // Cancel has the focus.
  await dialog.waitFor({ state: "detached" });
  await keys("d", "Tab", "Enter");
  await sees("Discarded 2 failures.");
  await rows(2);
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
  const refusals = page.getByText("Reload failed", { exact: true });
  const reload = () => click("Reload code").then(() => click("Reload", dialog));
  await order("break the code");
  await order("signal a reload");
  await headline("The last reload failed");
  await refusals.nth(1).waitFor();
  await order("mend the code");
  await reload();
  await sees("Reloaded 2 workers.");
  await gone(refusals.first());

  await order("break the code");
  await reload();
  await sees("Reloaded 0 of 2 workers.");
  assert.equal(await page.locator(".toast p", { hasText: "kept its code" }).count(), 2);
  await refusals.nth(1).waitFor();
  await order("mend the code");
  await order("signal a reload");
  await headline("Working, with");
  assert.equal(await refusals.count(), 0);
}

async function followCanary() {
  await order("start a canary");
  await sees(/^\w+ against \w+ · 10% of attempts/);
  await sees("New failures");
  await order("reload one worker");
  await sees("the workers run different releases");
  await sees("mended.lua differs");
  await order("mend the code");
  await order("signal a reload");
  await gone(page.getByText("the workers run different releases").first());
  await headline("Working, with");
}

async function reloadWithAFrozenWorker() {
  await click("Reload code");
  await balance(1);
  await order("freeze a worker");
  await click("Reload", dialog);
  await sees("Reloaded 1 of 2 workers.");
  await sees("fell silent before it answered");
  await order("thaw it");
  await balance(2);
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
  await visit(`failures?q=${record.id}`);
  await sees(`Success ${record.id} of billing is not in this list`);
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

async function followATrace() {
  await api("POST", "send/late", {}, { "Idempotency-Key": "late-1" });
  await lookUp("late-1");
  await sees("Next attempt");
  await order("let the late one pass");
  await lookUp("late-1");
  await sees("Done");
  assert.equal(await page.getByText("Next attempt").count(), 0);

  await api("POST", "consumers/mirror/pause");
  await order("have a partner publish");
  await lookUp("news-1");
  await sees("Nothing is known");
  await page.getByLabel("Routing key").fill("partner.news");
  await keys("Enter");
  const consumer = (name) => page.locator("section", { hasText: `Consumer ${name}` });
  await sees("Done", consumer("feed"));
  await sees("Pending", consumer("mirror"));
  await picture("trace");
  await api("POST", "consumers/mirror/resume");
  await sees("Done", consumer("mirror"));
}

async function releaseAKey() {
  await keys("1");
  for (const id of ["line-1", "line-2"]) await api("POST", "send/line?key=A-17", {}, { "Idempotency-Key": id });
  await headline("A failure holds a key of history");
  await tile("Parked", 1);
  await sees("Listening", row("pay"));
  await picture("keys");
  await click("Release A-17");
  await sees("without line-1", dialog);
  await click("Release the key", dialog);
  await tile("Parked", 0);
}

async function cancelAndPause() {
  await keys("3");
  await click("Next");
  await sees("Page 2");
  await page.getByRole("button", { name: "Next", disabled: true }).waitFor();
  await page.getByLabel("Search delayed sends").fill("ATER-7");
  await rows(11);
  await picture("delayed");
  await click("Cancel later-77");
  await click("Cancel the send", dialog);
  await rows(10);
  await keys("1");
  await click("Pause archive");
  await sees("Paused", row("archive"));
  // The replays show in the chart: its line leaves the floor, which is at 100.
  await page.waitForFunction(() => /,\d?\d\.\d/.test(document.querySelector(".chart .trace.info").getAttribute("d")));
}

async function tellCausesApart() {
  const TROUBLES = [
    ...["25 EUR", "19.99 USD", "$1,097.04"].map((amount) => `carrier: ${amount} is too much`),
    ...["ANACRH", "XY7"].map((code, day) => `carrier: coupon ${code} ended on 2030-01-0${day + 1}T08:00:00Z`),
    ...[404, 503].map((status) => `carrier: upstream returned ${status}`),
    ...["hat", "blue-shirt"].map((slug) => `carrier: GET https://shop.test/p/${slug} is slow`),
    ...["reset", "refused"].map((end) => `carrier: GET https://shop.test/${"long-".repeat(60)} was ${end}`),
    ...["no name", "no street"].map((line) => `carrier: a bad address:\n${line}`),
  ];
  for (const trouble of TROUBLES) await api("POST", "send/order.created", { trouble });
  await visit("failures?q=carrier");
  await rows(9 + TROUBLES.length);
  await sees("9 causes");
  for (const [text, amount] of Object.entries({ "too much": 3, coupon: 2, "is slow": 2, 404: 1, "no street": 1 }))
    await row(text).locator("strong", { hasText: amount }).waitFor();
}

async function repairABody() {
  await api("POST", "send/order.created", { trouble: "no such <b>town</b>" }, { "Idempotency-Key": "typo" });
  await openFailure("typo");
  await sees(/app\.lua:\d+/, page.locator("section", { hasText: "Stack" }));
  await sees(/^[\da-f]{8}$/, page.locator("section", { hasText: "Summary" }));
  await click("Write a spec");
  const saved = page.waitForEvent("download");
  await click("Download", dialog);
  await (await saved).saveAs(`${process.env.DONE}/${(await saved).suggestedFilename()}`);
  await order("run the spec");

  await click("Edit and replay");
  const body = dialog.getByLabel("Body");
  assert.equal(await body.inputValue(), '{"trouble":"no such <b>town</b>"}');
  await body.fill('{"town": "Ulm",}');
  await click("Replay", dialog);
  await sees("Not replayed: the new body is refused", dialog);
  await picture("edit");
  assert.equal(await body.inputValue(), '{"town": "Ulm",}');
  await body.fill('{"town": "Ulm"}');
  await click("Replay", dialog);
  await headline("Success");
  await sees('"town": "Ulm"', page.locator("section", { hasText: "New body" }));
  await sees("no such <b>town</b>", page.locator("section", { hasText: "Original body" }));
}

await tell([
  signIn,
  readMessagesAsText,
  fitNarrowScreen,
  discardByKeyboard,
  keepThePlace,
  actOnWhatIsNamed,
  replayInVain,
  reloadAndMend,
  followCanary,
  reloadWithAFrozenWorker,
  followAnotherOperator,
  replayGroup,
  settleUncertainSteps,
  followATrace,
  releaseAKey,
  cancelAndPause,
  tellCausesApart,
  repairABody,
]);
