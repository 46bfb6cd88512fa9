// Drains pg-boss's strict FIFO. Usage: node pgboss.mjs URL ROWS BATCH CONCURRENCY GROUPS
import { PgBoss } from "pg-boss";

const [connectionString, ...numbers] = process.argv.slice(2);
const [rows, batchSize, localConcurrency, groups] = numbers.map(Number);
const boss = new PgBoss({ connectionString });
await boss.start();
const sql = (text) => boss.getDb().executeSql(text);
await boss.createQueue("task", { policy: "key_strict_fifo" });
for (let first = 0; first < rows; first += 1000) {
  const job = (_, n) => ({ data: { body: "x".repeat(100) }, singletonKey: `g${(first + n) % groups}` });
  await boss.insert("task", Array.from({ length: Math.min(1000, rows - first) }, job));
}
await sql("VACUUM ANALYZE");
await sql("CHECKPOINT");

let handled = 0, started, finish;
const finished = new Promise((resolve) => (finish = resolve));
const task = async (jobs) => {
  started ??= performance.now();
  if ((handled += jobs.length) === rows) finish();
};
const options = { batchSize, localConcurrency, burstWhenBatchFull: true, pollingIntervalSeconds: 0.5 };
// With one group, no batch is ever full of more than one, and that is no reason to go on at once.
const fetchInTurn = async () => {
  while (handled < rows) {
    const jobs = await boss.fetch("task");
    await task(jobs);
    await boss.complete("task", jobs.map((job) => job.id));
  }
};
await (batchSize > 1 ? boss.work("task", options, task) : fetchInTurn());
await finished;
const left = "SELECT 1 FROM pgboss.job WHERE name = 'task' AND state <> 'completed' LIMIT 1";
while ((await sql(left)).rows.length);
const seconds = (performance.now() - started) / 1000;

await boss.stop();
if (handled !== rows) throw new Error("not every job ran exactly once");
console.log(rows / seconds);
