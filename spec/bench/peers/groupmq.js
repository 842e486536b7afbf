// GroupMQ on Redis alone: a task for each group adds its jobs in order, and one worker checks that order.
// Usage: node groupmq.js REDIS_PORT QUEUE COUNT GROUPS CONCURRENCY
const Redis = require("ioredis");
const { Queue, Worker } = require("groupmq");

const [port, namespace, ...numbers] = process.argv.slice(2);
const [count, groups, concurrency] = numbers.map(Number);

async function main() {
  const redis = new Redis({ host: "127.0.0.1", port: Number(port), maxRetriesPerRequest: null });
  const queue = new Queue({ redis, namespace, autoBatch: { size: 100, maxWaitMs: 2 } });
  const last = new Map();
  let handled = 0;
  let disordered = 0;
  const handler = async (job) => {
    disordered += job.data.n < (last.get(job.groupId) ?? 0) ? 1 : 0;
    last.set(job.groupId, job.data.n);
  };
  const worker = new Worker({ queue, concurrency, handler });
  const drained = new Promise((resolve) => worker.on("completed", () => ++handled === count && resolve()));
  worker.run();

  async function send(group) {
    for (let n = group; n <= count; n += groups) {
      await queue.add({ groupId: `k${group}`, data: { n, pad: "x".repeat(236) } });
    }
  }
  const start = performance.now();
  await Promise.all([drained, ...Array.from({ length: groups }, (_, index) => send(index + 1))]);
  console.log(JSON.stringify({ count, disordered, seconds: (performance.now() - start) / 1000 }));
  process.exit(0);
}

main();
