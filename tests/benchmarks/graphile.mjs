// Drains graphile-worker at its tuned settings, in named queues if GROUPS is above 0.
// Usage: node graphile.mjs URL PAYLOAD ROWS QUEUE CONCURRENCY GROUPS
import { Logger, makeWorkerUtils, run } from "graphile-worker";

const [connectionString, payload, ...numbers] = process.argv.slice(2);
const [rows, size, concurrentJobs, groups] = numbers.map(Number);
const queue = groups ? `'g' || n % ${groups}` : "null";
const logger = new Logger(() => () => {});
const utils = await makeWorkerUtils({ connectionString, logger });
const sql = (...query) => utils.withPgClient((client) => client.query(...query));
await utils.migrate();
await sql(`SELECT count(*) FROM graphile_worker.add_jobs(ARRAY(
  SELECT ('task', $1::json, ${queue}, null, null, null, null, null)
    ::graphile_worker.job_spec FROM generate_series(1, ${rows}) n))`, [payload]);
await sql("VACUUM ANALYZE");
await sql("CHECKPOINT");

let handled = 0, started, finish;
const finished = new Promise((resolve) => (finish = resolve));
const task = () => {
  started ??= performance.now();
  if (++handled === rows) finish();
};
const worker = { concurrentJobs, maxPoolSize: concurrentJobs + 1, localQueue: { size: size || -1 } };
// With one slot, a completion that is put off leaves the only queue locked until the next poll.
const delay = concurrentJobs > 1 ? 0 : -1;
const preset = { worker: { ...worker, completeJobBatchDelay: delay, failJobBatchDelay: delay } };
const runner = await run({ connectionString, logger, taskList: { task }, preset });
await finished;
await runner.stop();
const seconds = (performance.now() - started) / 1000;

const left = await sql("SELECT count(*)::int AS n FROM graphile_worker._private_jobs");
if (left.rows[0].n !== 0 || handled !== rows) throw new Error("not every job ran exactly once");
await utils.release();
console.log(rows / seconds);
