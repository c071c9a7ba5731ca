"""Times one client's acquire and release on each lock, and prints the medians as JSON.

Arguments are four loopback ports: Fencepost, Fencepost with `appendfsync always`, etcd, ZooKeeper.
"""

import asyncio
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import etcd3
import fencepost
import fencepost.asyncio
import redis
import redis.asyncio
from kazoo.client import KazooClient

HOST = "127.0.0.1"
TTL_S = 30
ROUNDS = 15
ROUND_S = 0.06
# ZooKeeper needs this long for its just-in-time compiler.
WARM_UP_S = {"ZooKeeper": 6.0, "etcd": 1.0}

Cycle = Callable[[], object]


def require(outcome: object) -> None:
    if not outcome:
        raise RuntimeError("an acquire or a release failed")


def lock_object(lock: Any) -> Cycle:
    def cycle() -> None:
        require(lock.acquire())
        lock.release()

    return cycle


def bare_commands(client: Any, verb: str, *names: object) -> Cycle:
    def cycle() -> None:
        token, _, _ = client.execute_command(f"{verb}ACQUIRE", *names, "owner")
        require(client.execute_command(f"{verb}RELEASE", *names, "owner", token))

    return cycle


def asyncio_cycles(port: int) -> dict[str, Cycle]:
    """Each cycle is a task of its own, as a request in a server is."""
    loop, client = asyncio.new_event_loop(), redis.asyncio.Redis(host=HOST, port=port)
    lock = fencepost.asyncio.Lock(client, "async", TTL_S)

    async def library() -> None:
        require(await lock.acquire())
        await lock.release()

    async def bare() -> None:
        token, _, _ = await client.execute_command("LOCK.ACQUIRE", "bare", "owner")
        require(await client.execute_command("LOCK.RELEASE", "bare", "owner", token))

    return {
        "asyncio": lambda: loop.run_until_complete(library()),
        "asyncio, bare": lambda: loop.run_until_complete(bare()),
    }


def etcd_lock(port: int) -> Cycle:
    """Two writes on one long lease: the library's own lock makes a third, for a new lease."""
    client = etcd3.client(HOST, port, grpc_options=[("grpc.enable_http_proxy", 0)])
    lease, ops = client.lease(600), client.transactions
    take = [ops.create("job") == 0], [ops.put("job", "owner", lease=lease)], []
    free = [ops.value("job") == "owner"], [ops.delete("job")], []

    def cycle() -> None:
        require(client.transaction(*take)[0])
        require(client.transaction(*free)[0])

    return cycle


def zookeeper_lock(port: int) -> Cycle:
    client = KazooClient(f"{HOST}:{port}")
    client.start()
    return lock_object(client.Lock("/job"))


def seconds_each(cycle: Cycle, duration_s: float) -> float:
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < duration_s:
        cycle()
        count += 1
    return elapsed / count


def main() -> None:
    default_port, synced_port, etcd_port, zookeeper_port = map(int, sys.argv[1:])
    default, synced = redis.Redis(HOST, default_port), redis.Redis(HOST, synced_port)
    names = [f"stock:{index}" for index in range(1024)]
    held = fencepost.Lock(default, "held", TTL_S)
    require(held.acquire())
    token, _, _ = default.execute_command("LOCK.ACQUIRE", "kept", "owner")
    renewal = ("LOCK.RENEW", "kept", "owner", token)
    cycles = {
        "default": lock_object(default.lock("job", TTL_S, lock_class=fencepost.Lock)),
        "synced": lock_object(synced.lock("job", TTL_S, lock_class=fencepost.Lock)),
        "bare redis-py commands": bare_commands(default, "LOCK.", "bare"),
        "redis-py's own lock": lock_object(default.lock("own", TTL_S)),
        "Set of 1,024 names": lock_object(fencepost.Lock(default, names, TTL_S)),
        "Set of 1,024 names, bare": bare_commands(default, "LOCK.M", len(names), *names),
        "A renewal": held.reacquire,
        "A renewal, bare": lambda: default.execute_command(*renewal),
        **asyncio_cycles(default_port),
        "etcd": etcd_lock(etcd_port),
        "ZooKeeper": zookeeper_lock(zookeeper_port),
    }
    for name, cycle in cycles.items():
        seconds_each(cycle, WARM_UP_S.get(name, ROUND_S))
    rounds = [
        {name: seconds_each(cycle, ROUND_S) for name, cycle in cycles.items()}
        for _ in range(ROUNDS)
    ]
    print(json.dumps({name: statistics.median(each[name] for each in rounds) for name in cycles}))


if __name__ == "__main__":
    main()
