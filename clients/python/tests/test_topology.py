import asyncio

import fencepost.asyncio
import pytest
import redis
import redis.asyncio
from fencepost import Lock
from support import PATIENCE, eventually, free_port


def test_holder_and_waiter_ride_out_a_sentinel_failover(start, background):
    primary = start()
    replica = start("--replicaof", "127.0.0.1", str(primary.port))
    eventually(lambda: primary.stat("sync_replicas") == 1)
    config = f"""
        sentinel monitor locks 127.0.0.1 {primary.port} 1
        sentinel down-after-milliseconds locks 1000
        sentinel failover-timeout locks 2000
    """
    watcher = start("--sentinel", config=config)
    eventually(
        lambda: "'master-link-status', 'ok'" in str(watcher.call("SENTINEL", "REPLICAS", "locks"))
    )
    client = redis.Sentinel([("127.0.0.1", watcher.port)]).master_for("locks")

    def wait():
        with client.lock("job", lock_class=Lock) as lock:
            return lock.token

    with client.lock("job", timeout=30, lock_class=Lock) as lock:
        token = lock.token
        waiter = background(wait)
        primary.await_waiters(1)
        primary.kill()
        assert lock.reacquire()
        replica.await_waiters(1)
    assert waiter.result(PATIENCE) > token


@pytest.fixture
def cluster(start):
    """Two primaries. The first serves the tag {b}, the second {a}."""
    buses = [free_port(), free_port()]
    nodes = [start("--cluster-enabled", "yes", "--cluster-port", str(bus)) for bus in buses]
    for epoch, (node, first) in enumerate(zip(nodes, (0, 8192), strict=True), 1):
        node.call("CLUSTER", "ADDSLOTSRANGE", first, first + 8191)
        node.call("CLUSTER", "SET-CONFIG-EPOCH", epoch)
    nodes[0].call("CLUSTER", "MEET", "127.0.0.1", nodes[1].port, buses[1])
    eventually(lambda: all("cluster_state:ok" in node.call("CLUSTER", "INFO") for node in nodes))
    eventually(lambda: all(node.stat("slots") == 8192 for node in nodes))
    return nodes


def test_names_and_sets_find_their_cluster_node(cluster):
    client = cluster[0].client(redis.RedisCluster)
    with client.lock("{b}", lock_class=Lock), Lock(client, ["{a}1", "{a}2"]) as pair:
        assert pair.reacquire() and pair.owned() and pair.locked()
        assert [node.stat("locks") for node in cluster] == [1, 2]
    with pytest.raises(redis.exceptions.RedisClusterException, match="same key slot"):
        Lock(client, ["{a}", "{b}"]).acquire()

    async def from_asyncio():
        async with (
            cluster[0].client(redis.asyncio.RedisCluster) as client,
            client.lock("{b}", lock_class=fencepost.asyncio.Lock),
            fencepost.asyncio.Lock(client, ["{a}1", "{a}2"]),
        ):
            return [node.stat("locks") for node in cluster]

    assert asyncio.run(from_asyncio()) == [1, 2]
    assert [node.stat("locks") for node in cluster] == [0, 0]


def begin_move(source, target):
    """Of the slot of {b}. Returns the command that ends the move on a node."""
    slot = source.call("CLUSTER", "KEYSLOT", "{b}")
    source_id, target_id = (node.call("CLUSTER", "MYID") for node in (source, target))
    target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    return "CLUSTER", "SETSLOT", slot, "NODE", target_id


def errors(node, code):
    return node.admin.info("errorstats").get(f"errorstat_{code}", {"count": 0})["count"]


def turn_on_a_thread(node):
    with Lock(node.client(redis.RedisCluster), "{b}new") as lock:
        return lock.token


def turn_in_a_task(node):
    async def turn():
        async with (
            node.client(redis.asyncio.RedisCluster) as client,
            fencepost.asyncio.Lock(client, "{b}new") as lock,
        ):
            return lock.token

    return asyncio.run(turn())


@pytest.mark.parametrize("turn", [turn_on_a_thread, turn_in_a_task])
def test_ask_is_followed_into_a_half_moved_slot(cluster, turn):
    source, target = cluster
    with Lock(source.client(redis.RedisCluster), "{b}held", mirror=False) as held:
        begin_move(source, target)
        assert turn(source) > held.token
        assert errors(source, "ASK") and target.stat("grants") == 1
        assert held.reacquire() and held.owned() and held.locked()
    assert target.stat("locks") == 0


@pytest.mark.parametrize("turn", [turn_on_a_thread, turn_in_a_task])
def test_a_request_is_resent_until_its_slot_is_handed_over(cluster, background, turn):
    source, target = cluster
    end_move = begin_move(source, target)
    source.call("CLIENT", "PAUSE", PATIENCE * 1000, "WRITE")
    for node in (target, source):
        node.call(*end_move)
    waiter = background(turn, target)
    # More than redis-py resends by itself.
    eventually(lambda: waiter.done() or errors(target, "TRYAGAIN") > 200)
    assert target.stat("slots_awaited") == 1 and not waiter.done()
    source.call("CLIENT", "UNPAUSE")
    assert waiter.result(PATIENCE)


def test_a_mirrored_lock_is_renewed_once_its_key_has_moved(cluster, background):
    source, target = cluster
    with Lock(source.client(redis.RedisCluster), "{b}held", thread_local=False) as held:
        begin_move(source, target)
        turn_on_a_thread(source)
        renewal = background(held.reacquire)
        eventually(lambda: errors(source, "TRYAGAIN"))
        source.call("MIGRATE", "127.0.0.1", target.port, "{b}held", 0, 5000)
        assert renewal.result(PATIENCE) and held.locked()
    assert [node.admin.dbsize() for node in cluster] == [0, 0]
