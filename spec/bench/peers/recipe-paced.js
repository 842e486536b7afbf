// The work of recipe.js for each message, at a steady pace, timed from the start of a send to its handler.
// Usage: node recipe-paced.js AMQP_PORT REDIS_PORT QUEUE classic|quorum COUNT PER_SECOND
const amqp = require("amqplib");
const Redis = require("ioredis");

const WINDOW = 1000;
const [amqpPort, redisPort, queue, type, countText, rateText] = process.argv.slice(2);
const count = Number(countText);

async function main() {
  const redis = new Redis({ host: "127.0.0.1", port: Number(redisPort), enableAutoPipelining: true });
  const connect = () => amqp.connect(`amqp://127.0.0.1:${amqpPort}`, { noDelay: true });
  const output = await (await connect()).createConfirmChannel();
  const input = await (await connect()).createChannel();
  await input.assertQueue(queue, { durable: true, arguments: { "x-queue-type": type } });
  await input.prefetch(WINDOW);

  let handled = 0;
  const sentAt = [];
  const latencies = [];
  const { promise: drained, resolve } = deferred();
  await input.consume(queue, async (message) => {
    const key = `${queue}:${message.properties.messageId}`;
    if (await redis.exists(key)) {
      const { n } = JSON.parse(message.content);
      latencies[n] = (performance.now() - sentAt[n]) / 1000;
      await redis.del(key);
    }
    input.ack(message);
    if (++handled === count) resolve();
  });

  async function send(n) {
    sentAt[n] = performance.now();
    const key = `${queue}:m${n}`;
    const body = JSON.stringify({ n, pad: "x".repeat(236) });
    await redis.set(key, `0${body}`);
    await new Promise((confirmed, refused) =>
      output.sendToQueue(queue, Buffer.from(body), { persistent: true, mandatory: true, messageId: `m${n}` },
        (error) => (error ? refused(error) : confirmed())));
    await redis.set(key, `1${body}`, "XX");
  }

  const start = performance.now();
  const sends = [];
  for (let n = 0; n < count; n++) {
    const due = start + (n * 1000) / Number(rateText);
    await new Promise((wake) => setTimeout(wake, Math.max(0, due - performance.now())));
    sends.push(send(n));
  }
  await Promise.all([drained, ...sends]);
  console.log(JSON.stringify({ count, latencies }));
  await input.deleteQueue(queue);
  process.exit(0);
}

function deferred() {
  let resolve;
  return { promise: new Promise((r) => (resolve = r)), resolve };
}

main();
