// An operator who watches the overview through outages, for outages_spec.lua.

import assert from "node:assert/strict";
import { headline, order, page, picture, row, sees, tell, tile } from "./browser.mjs";

const TRUE = { Handled: 2, Queued: 20, Held: 94, Running: 6, Retrying: 1, Outbox: 0, Delayed: 1, Failed: 1 };
const unknown = (...titles) => Object.fromEntries(titles.map((title) => [title, "–"]));
const WITHOUT_REDIS = unknown("Handled", "Held", "Running", "Retrying", "Outbox", "Delayed", "Failed");
const WITHOUT_RABBITMQ = unknown("Queued", "Retrying");

async function shows(words, changes) {
  await headline(words);
  for (const [title, value] of Object.entries({ ...TRUE, ...changes })) await tile(title, value);
}

const atRest = () => shows("No worker runs the scanner role");

async function outage(trouble, words, changes, remedy) {
  await order(trouble);
  await shows(words, changes);
  await sees(words, page.getByRole("alert"));
  assert.equal(await row("export").getByText("Working").count(), 0);
  await picture(trouble);
  if (remedy) await order(remedy).then(atRest);
}

async function loseRedis() {
  await outage("fill Redis", "Redis is full", {}, "empty Redis");
  await outage("block Redis", "Redis refuses writes", unknown("Held", "Running"), "unblock Redis");
  await outage("freeze Redis", "Redis is away", WITHOUT_REDIS, "thaw Redis");
  await outage("stop Redis", "Redis is away", WITHOUT_REDIS, "start Redis");
  await sees("A message in the outbox is past its time");
}

async function loseRabbitMQ() {
  await order("fill RabbitMQ");
  await shows("RabbitMQ blocks publishing");
  await order("empty RabbitMQ").then(atRest);
  // What a worker holds goes back to the broker once it gives its connection up.
  await outage("freeze RabbitMQ", "RabbitMQ is away", { ...WITHOUT_RABBITMQ, Held: "(94|47|0)" });
  await outage("stop RabbitMQ", "RabbitMQ is away", { ...WITHOUT_RABBITMQ, Held: 0 });
}

async function loseTheWorkers() {
  await order("stop the workers");
  await headline("The state is unknown");
  await sees(/No news from the worker\. What you see is from \d/, page.getByRole("alert"));
}

await tell([atRest, loseRedis, loseRabbitMQ, loseTheWorkers]);
