// An operator who looks after orders that wait for payment, for waiting_spec.lua.

import assert from "node:assert/strict";
import { api, click, dialog, gone, headline, keys, page, row, rows, sees, tell, tile, visit } from "./browser.mjs";

async function findThoseThatWait() {
  await tile("Waiting", 4);
  await keys("4");
  await rows(4);
  await page.getByRole("button", { name: /^paid/ }).click();
  await rows(3);
  await sees("for paid with key <b>3", row("<b>3"));
  assert.equal(await page.locator("main b").count(), 0);
}

async function readATimeLine() {
  await click("All");
  await click("paid-1", page, "link");
  await sees("paid receipt-1 came", row("payment"));
  await sees("ends in 2 d", row("settle in"));
  const bars = await page
    .locator("td.course line:nth-child(2)")
    .evaluateAll((all) => all.map((one) => [one.getAttribute("class"), parseFloat(one.getAttribute("x2"))]));
  assert.deepEqual(
    bars.map(([tone]) => tone),
    ["good", "info", "warn"],
  );
  assert(bars[0][1] <= bars[1][1] && bars[1][1] < bars[2][1]);
}

async function endWaits() {
  await click("Wake paid-1");
  await click("Wake it", dialog);
  await sees("It is not waiting now.");
  await visit("waiting");
  for (const verb of ["Undo", "Cancel"]) {
    await click(`${verb} to-${verb.toLowerCase()}`);
    await click(`${verb} it`, dialog);
    await gone(row(`to-${verb.toLowerCase()}`));
  }
  await rows(1);
}

async function readAFailure() {
  const [{ ref }] = (await api("GET", "failures")).failures;
  await visit(`failure?ref=${ref}`);
  await sees("an operator woke it", row("settle in"));
}

async function undoAFailure() {
  await click("Undo");
  await click("Undo it", dialog);
  await headline("Success");
}

await tell([findThoseThatWait, readATimeLine, endWaits, readAFailure, undoAFailure]);
