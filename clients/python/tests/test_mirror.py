"""Beside redis-py's own lock, as in a rolling deploy, and beside other keys."""

import asyncio
from concurrent.futures import wait

import fencepost.asyncio
import pytest
import redis.asyncio
from fencepost import Lock
from support import PATIENCE


@pytest.mark.parametrize("options", [{"protocol": 2}, {"protocol": 3, "decode_responses": True}])
@pytest.mark.parametrize("classes", [(None, Lock), (Lock, None)], ids=["old first", "new first"])
def test_it_and_redis_pys_lock_exclude_each_other(any_server, background, classes, options):
    client = any_server.client(**options)
    first, second = (client.lock("job", 60, lock_class=it, thread_local=False) for it in classes)
    with first:
        assert second.locked() and not second.owned()
        assert not second.acquire(blocking=False)
        waiter = background(second.acquire)
        assert not wait([waiter], timeout=0.2).done
    assert waiter.result(PATIENCE)
    assert second.owned() and first.locked() and not first.acquire(blocking=False)
    second.release()
    assert not first.locked() and not second.locked()
    assert client.dbsize() == 0


@pytest.mark.parametrize("new_first", [False, True])
def test_so_do_the_asyncio_locks(any_server, new_first):
    async def take_turns():
        async with any_server.client(redis.asyncio.Redis) as client:
            locks = [client.lock("job", 60), fencepost.asyncio.Lock(client, "job", 60)]
            first, second = locks[::-1] if new_first else locks
            async with first:
                assert await second.locked() and not await second.acquire(blocking=False)
                waiter = asyncio.create_task(second.acquire())
                await asyncio.wait([waiter], timeout=0.2)
                assert not waiter.done()
            assert await waiter and not await first.acquire(blocking=False)
            await second.release()
            assert not await first.locked() and not await second.locked()

    asyncio.run(asyncio.wait_for(take_turns(), PATIENCE))


def test_a_set_mirrors_every_name_for_as_long_as_its_lease(server):
    client = server.client()
    both = Lock(client, ["a", "b"], timeout=100)
    with client.lock("b"):
        assert both.locked() and not both.acquire(blocking=False)
    with both:
        both.extend(100)
        assert all(160 < client.ttl(name) <= 201 for name in "ab")
    assert client.dbsize() == 0


@pytest.mark.parametrize("mirror", [False, True])
def test_a_flush_frees_no_lock(server, mirror):
    client = server.client()
    rival = Lock(client, "job", mirror=mirror)
    with Lock(client, "job", mirror=mirror) as lock:
        client.flushall()
        assert lock.owned() and rival.locked() and not rival.acquire(blocking=False)
        lock.reacquire()
        assert client.exists("job") == mirror
    assert not rival.locked()


@pytest.mark.parametrize("terms", [{"mirror": False}, {"shared": True}, {"limit": 1}, {"limit": 2}])
def test_a_lock_with_no_mirror_may_be_named_as_its_data(server, terms):
    client = server.client()
    client.hset("order", "state", "new")
    assert not Lock(client, "order").acquire(blocking=False)
    lock = Lock(client, "order", blocking=False, **terms)
    assert not lock.locked()
    with lock:
        assert lock.owned() and lock.locked()
    assert client.hget("order", "state") == b"new"
