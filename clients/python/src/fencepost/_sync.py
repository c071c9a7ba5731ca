"""The lock for threads."""

import os
import threading
import time
from typing import Any, Literal

import redis.lock

from fencepost._base import BaseLock
from fencepost._lease import Chore
from fencepost._owner import Worker
from fencepost._steps import Steps, T
from fencepost._timer import Timer


def _drive(client: Any, steps: Steps[T]) -> T:
    try:
        step = next(steps)
        while True:
            reply = None
            try:
                if isinstance(step, tuple):
                    reply = client.execute_command(*step)
                else:
                    time.sleep(step)
            except BaseException as error:
                step = steps.throw(error)
            else:
                step = steps.send(reply)
    except StopIteration as done:
        result: T = done.value
        return result


def _perform(chore: Chore) -> None:
    if lease := chore.target():
        _drive(lease.client, chore.steps(lease))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.worker = Worker()


_thread = _Thread()
_timer = Timer(_perform)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_timer.reset)


class Lock(BaseLock, redis.lock.Lock):
    """A fair, fenced lock that renews itself. The thread that holds it may acquire it again."""

    def __enter__(self) -> "Lock":
        _drive(self.redis, self._enter())
        return self

    def __exit__(self, *_: object) -> None:
        _drive(self.redis, self._exit())

    def acquire(
        self,
        sleep: float | None = None,
        blocking: bool | None = None,
        blocking_timeout: float | None = None,
        token: str | bytes | None = None,
    ) -> bool:
        """Returns whether the lock was granted. redis-py's `token` becomes the owner's label."""
        return _drive(self.redis, self._acquire(sleep, blocking, blocking_timeout, token))

    def release(self) -> None:
        """Undoes one `acquire`. Raises LockLostError if the lock did not last until now."""
        _drive(self.redis, self._release(self._lease()))

    def extend(self, additional_time: float, replace_ttl: bool = False) -> Literal[True]:
        """Lengthens the lease by, or with `replace_ttl` to, so many seconds. Never shortens it."""
        return _drive(self.redis, self._extend(self._lease(), additional_time, replace_ttl))

    def reacquire(self) -> Literal[True]:
        """Renews the lease now."""
        return _drive(self.redis, self._reacquire(self._lease()))

    def owned(self) -> bool:
        """Asks the server whether the caller holds the lock."""
        return _drive(self.redis, self._owned())

    def locked(self) -> bool:
        """Asks the server whether anybody does. With `mirror`, a key of its name counts."""
        return _drive(self.redis, self._locked())

    def _worker(self) -> Worker:
        return _thread.worker

    def _has_one_connection(self) -> bool:
        return getattr(self.redis, "connection", None) is not None

    def _others_may_release(self) -> bool:
        return not self.thread_local

    @staticmethod
    def _later(delay: float, chore: Chore) -> None:
        _timer.later(delay, chore)
