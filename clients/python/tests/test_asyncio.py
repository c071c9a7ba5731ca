import asyncio
import functools

import pytest
import redis.asyncio
from fencepost import LockLostError
from fencepost.asyncio import Lock
from support import PATIENCE, eventually


def in_event_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), PATIENCE))

    return run


async def take_turn(lock):
    async with lock:
        return lock.token


@pytest.mark.parametrize("single", [False, True])
@in_event_loop
async def test_tasks_that_share_a_lock_object_take_turns_in_order(any_server, single):
    async with any_server.client(redis.asyncio.Redis, single_connection_client=single) as client:
        lock = client.lock("job", lock_class=Lock)
        waiters = []
        async with lock:
            tokens = [lock.token]
            assert await take_turn(lock) == lock.token
            for count in (1, 2, 3):
                waiters.append(asyncio.create_task(take_turn(lock)))
                await asyncio.to_thread(any_server.await_waiters, count)
            assert await lock.owned() and await lock.extend(1) and await lock.reacquire()
        tokens += await asyncio.gather(*waiters)
        assert tokens == sorted(set(tokens))
        assert not await lock.locked()


@in_event_loop
async def test_the_watchdog_renews_until_the_lock_is_revoked(server):
    async with server.client(redis.asyncio.Redis) as client:
        notices = asyncio.Queue()
        lock = Lock(client, "job", timeout=2, on_lost=notices.put_nowait)
        await asyncio.wait_for(lock.acquire(), PATIENCE)
        await asyncio.to_thread(eventually, lambda: server.stat("renewals") >= 4)
        assert server.call("LOCK.REVOKE", "job", lock.token) == 1
        assert "revoked" in str(await notices.get())
        with pytest.raises(LockLostError, match="revoked"):
            await lock.release()


@in_event_loop
async def test_loss_can_cancel_the_work_while_the_server_is_silent(server):
    async def work(client):
        task = asyncio.current_task()
        async with Lock(client, "job", timeout=1, on_lost=lambda _: task.cancel()):
            server.freeze()
            try:
                await asyncio.Event().wait()
            finally:
                server.thaw()

    async with server.client(redis.asyncio.Redis, socket_timeout=None) as client:
        with pytest.raises(LockLostError, match=r"ran out|expired"):
            await asyncio.create_task(work(client))


@pytest.mark.parametrize("granted_meanwhile", [False, True])
@in_event_loop
async def test_a_cancelled_waiter_leaves_nothing_behind(server, granted_meanwhile):
    token = server.call("LOCK.ACQUIRE", "job", "holder")[0]
    async with server.client(redis.asyncio.Redis) as client:
        waiter = asyncio.create_task(Lock(client, "job").acquire())
        await asyncio.to_thread(server.await_waiters, 1)
        if granted_meanwhile:
            # The loop does not run during this call, so the waiter cannot read its grant.
            server.call("LOCK.RELEASE", "job", "holder", token)
        waiter.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiter
        assert server.stat("waiters") == 0
        assert server.stat("locks") == (0 if granted_meanwhile else 1)


@in_event_loop
async def test_a_wait_outlasts_the_socket_timeout(server):
    token = server.call("LOCK.ACQUIRE", "job", "holder", "TTL", 2000)[0]
    async with server.client(redis.asyncio.Redis, socket_timeout=0.5) as client:
        assert await take_turn(Lock(client, "job")) > token


@in_event_loop
async def test_a_cancelled_release_still_frees_the_lock(server):
    async with server.client(redis.asyncio.Redis) as client:
        lock = Lock(client, "job", timeout=600)
        await lock.acquire()
        # The release has to connect first, and is cancelled there.
        await client.connection_pool.disconnect()
        release = asyncio.create_task(lock.release())
        await asyncio.sleep(0)
        release.cancel()
        with pytest.raises(asyncio.CancelledError):
            await release
        await asyncio.to_thread(eventually, lambda: server.stat("locks") == 0)


@in_event_loop
async def test_a_silent_server_does_not_hold_up_a_cancellation(server):
    server.call("LOCK.ACQUIRE", "job", "holder")
    async with server.client(redis.asyncio.Redis, socket_timeout=None) as client:
        waiter = asyncio.create_task(Lock(client, "job").acquire())
        await asyncio.to_thread(server.await_waiters, 1)
        server.freeze()
        waiter.cancel()
        await asyncio.wait([waiter], timeout=PATIENCE / 2)
        assert waiter.cancelled()
