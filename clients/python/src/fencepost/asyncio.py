"""The lock for asyncio. Its methods are those of `fencepost.Lock`, awaited."""

import asyncio
from collections.abc import Awaitable, Coroutine
from typing import Any, Literal
from weakref import WeakKeyDictionary

import redis.asyncio.lock

from fencepost._base import BaseLock
from fencepost._lease import Chore
from fencepost._owner import Worker
from fencepost._steps import Steps, T

__all__ = ["Lock"]

_workers: WeakKeyDictionary[object, Worker] = WeakKeyDictionary()
#: The event loop keeps only weak references to its tasks.
_chores: set[asyncio.Task[None]] = set()
#: How long a cancelled call waits for each reply while it gives the lock back.
_CLEANUP_PATIENCE = 2.0


async def _briefly(pending: Awaitable[T]) -> T:
    try:
        return await asyncio.wait_for(pending, _CLEANUP_PATIENCE)
    except asyncio.TimeoutError:
        raise redis.TimeoutError("no answer in time") from None


async def _drive(client: Any, steps: Steps[T]) -> T:
    cancelled = False
    try:
        step = next(steps)
        while True:
            pending = (
                client.execute_command(*step) if isinstance(step, tuple) else asyncio.sleep(step)
            )
            try:
                reply = await (_briefly(pending) if cancelled else pending)
            except BaseException as error:
                cancelled = cancelled or isinstance(error, asyncio.CancelledError)
                step = steps.throw(error)
            else:
                step = steps.send(reply)
    except StopIteration as done:
        result: T = done.value
        return result


def _perform(chore: Chore) -> None:
    if lease := chore.target():
        task = asyncio.create_task(_drive(lease.client, chore.steps(lease)))
        _chores.add(task)
        task.add_done_callback(_chores.discard)


class Lock(BaseLock, redis.asyncio.lock.Lock):
    """A fair, fenced lock that renews itself. The task that holds it may acquire it again."""

    async def __aenter__(self) -> "Lock":
        await _drive(self.redis, self._enter())
        return self

    async def __aexit__(self, *_: object) -> None:
        await _drive(self.redis, self._exit())

    async def acquire(
        self,
        blocking: bool | None = None,
        blocking_timeout: float | None = None,
        token: str | bytes | None = None,
        *,
        sleep: float | None = None,
    ) -> bool:
        """If cancelled, it leaves the queue and gives back a grant that it had not yet seen."""
        return await _drive(self.redis, self._acquire(sleep, blocking, blocking_timeout, token))

    # These three find the caller's lease at once, since `shield` awaits them in another task.

    def release(self) -> Coroutine[Any, Any, None]:
        return _drive(self.redis, self._release(self._lease()))

    def extend(
        self, additional_time: float, replace_ttl: bool = False
    ) -> Coroutine[Any, Any, Literal[True]]:
        return _drive(self.redis, self._extend(self._lease(), additional_time, replace_ttl))

    def reacquire(self) -> Coroutine[Any, Any, Literal[True]]:
        return _drive(self.redis, self._reacquire(self._lease()))

    async def owned(self) -> bool:
        return await _drive(self.redis, self._owned())

    async def locked(self) -> bool:
        return await _drive(self.redis, self._locked())

    def _worker(self) -> Worker:
        caller = asyncio.current_task() or asyncio.get_running_loop()
        return _workers.get(caller) or _workers.setdefault(caller, Worker())

    def _has_one_connection(self) -> bool:
        return getattr(self.redis, "single_connection_client", False)

    def _others_may_release(self) -> bool:
        # As in redis-py. Before Python 3.12, `wait_for(lock.acquire())` runs in a task of its own.
        return True

    @staticmethod
    def _later(delay: float, chore: Chore) -> None:
        asyncio.get_running_loop().call_later(delay, _perform, chore)
