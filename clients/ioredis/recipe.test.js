// Runs the recipe in docs/protocol.md against the server that REDIS_URL and REDIS_PID name.
// clients/python/tests/test_recipes.py starts that server, and this file.

import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import Redis from "ioredis";

const page = readFileSync(new URL("../../docs/protocol.md", import.meta.url), "utf8");
const source = page.match(/```js\n(.*?)```/s)[1];
const { withLock } = await import(`data:text/javascript,${encodeURIComponent(source)}`);

const { REDIS_URL, REDIS_PID } = process.env;
assert(REDIS_URL && REDIS_PID, "run this through clients/python/check.sh test");
const redis = new Redis(REDIS_URL);
after(() => redis.disconnect());

const counter = async (field) =>
  Number((await redis.info("fencepost")).match(`fencepost_${field}:(\\d+)`)[1]);
const holders = async (name) => {
  const info = await redis.call("LOCK.INFO", name);
  return info[info.indexOf("holder_count") + 1];
};

test("tasks on one connection take turns, in order, with rising tokens", async () => {
  const turns = [];
  let inside = 0;
  const take = (task) =>
    withLock(redis, "turns", { wait: 60_000 }, async ({ token }) => {
      assert.equal(++inside, 1);
      await sleep(5);
      turns.push({ task, token });
      inside--;
      return task;
    });
  assert.deepEqual(await Promise.all([0, 1, 2, 3].map(take)), [0, 1, 2, 3]);
  assert.deepEqual(turns.map((turn) => turn.task), [0, 1, 2, 3]);
  assert(turns.slice(1).every((turn, before) => turn.token > turns[before].token));
  assert.equal(await holders("turns"), 0);
});

test("the lock outlives its first lease", async () => {
  await withLock(redis, "long", { ttl: 2000 }, async ({ token }) => {
    await sleep(2500);
    assert((await redis.call("LOCK.CHECK", "long", token)) > 0);
  });
});

test("a caller that gives up leaves the queue", async () => {
  await withLock(redis, "busy", {}, async () => {
    await assert.rejects(withLock(redis, "busy", { wait: 100 }, assert.fail), /not acquired/);
    assert.equal(await counter("waiters"), 0);
  });
});

test("work that throws still releases", async () => {
  await assert.rejects(withLock(redis, "thrown", {}, () => assert.fail("no stock")), /no stock/);
  assert.equal(await holders("thrown"), 0);
});

test("a revoked lock aborts the signal", async () => {
  const work = ({ token, signal }) =>
    Promise.all([once(signal, "abort"), redis.call("LOCK.REVOKE", "revoked", token)]);
  await assert.rejects(withLock(redis, "revoked", { ttl: 3000 }, work), /revoked/);
});

test("a silent server aborts the signal", async (t) => {
  t.after(() => process.kill(Number(REDIS_PID), "SIGCONT"));
  const work = ({ signal }) => {
    process.kill(Number(REDIS_PID), "SIGSTOP");
    return once(signal, "abort");
  };
  await assert.rejects(withLock(redis, "silent", { ttl: 1000 }, work), /ran out/);
});
