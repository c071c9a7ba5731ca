"""What the threaded and the asyncio lock share: everything but the I/O."""

import contextlib
import logging
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any, Literal

from redis.exceptions import LockError

from fencepost._errors import FAILURES, LockLostError
from fencepost._lease import Chore, Lease
from fencepost._owner import Owner, Worker
from fencepost._steps import Command, Steps, ask, command_for, resend

Name = str | bytes | memoryview

#: The longest single WAIT. A longer wait asks again, from the back of the queue.
_LONGEST_WAIT = 24 * 60 * 60.0
#: How long past its wait a request is still resent.
_RESEND_PATIENCE = 2.0
#: A poll may be this late without costing the place.
_POLL_SLACK = 1.0

_log = logging.getLogger("fencepost")


class BaseLock(ABC):
    def __init__(
        self,
        redis: Any,
        name: Name | Iterable[Name],
        timeout: float | None = None,
        sleep: float = 0.1,
        blocking: bool = True,
        blocking_timeout: float | None = None,
        thread_local: bool = True,
        raise_on_release_error: bool = True,
        *,
        shared: bool = False,
        limit: int | None = None,
        mirror: bool = True,
        priority: int | None = None,
        label: str | bytes | None = None,
        renew: bool = True,
        poll: bool | None = None,
        on_lost: Callable[[LockLostError], object] | None = None,
    ) -> None:
        """The positional arguments are redis-py's. Times are seconds.

        name: one name, or several to take together under one token.
        timeout: the lease, or None for the server's.
        sleep: the time between polls, if `poll` is on.
        thread_local: False lets any thread release the lock, and turns re-entry off.
        shared, limit: hold it beside other shared holders, or as one of `limit` holders.
        mirror: an exclusive lock waits while a key has its name, and then keeps one there, so that
            it and redis-py's lock exclude each other. Pass False for a lock named as its data.
        priority: a hint for the server's policy.
        label: starts the owner id, in place of `host:pid`.
        renew: False turns the watchdog off, so that the lock ends with its first lease.
        poll: queue without blocking a connection. On by default for a client that has only one.
        on_lost: called once if the lease ends before its release. It must not block.
        """
        self.redis = redis
        self.name: Any = name
        self.timeout = timeout
        self.sleep = sleep
        self.blocking = blocking
        self.blocking_timeout = blocking_timeout
        self.thread_local = thread_local
        self.raise_on_release_error = raise_on_release_error
        self.on_lost = on_lost

        self._encode: Callable[[Name], bytes] = redis.get_encoder().encode
        single = isinstance(name, str | bytes | memoryview) or not isinstance(name, Iterable)
        names = [self.name] if single else self.name
        self._names = tuple(sorted({bytes(self._encode(each)) for each in names}))
        if not self._names:
            raise ValueError("a lock needs at least one name")
        if shared and limit is not None:
            raise ValueError("shared and limit exclude each other")
        self._mirror = mirror and not shared and limit is None
        self._terms: Command = (
            *(("SHARED",) if shared else ()),
            *(() if limit is None else ("LIMIT", limit)),
            *((b"MIRROR",) if self._mirror else ()),
            *(() if priority is None else ("PRIORITY", priority)),
        )
        self._label = label
        self._renew = renew
        self._poll = self._has_one_connection() if poll is None else poll
        self._leases: list[Lease] = []

    @property
    def token(self) -> int:
        """The fencing token. Send it with every write that the lock protects."""
        return self._lease().token

    def remaining(self) -> float:
        """Seconds for which the lock may be relied on; 0 if it is not held. Asks no server."""
        lease = self._find_lease()
        return lease.left() if lease else 0.0

    def check(self) -> None:
        """Raises LockLostError, with the cause, if the lease has ended. Asks no server."""
        self._lease().check()

    @abstractmethod
    def _worker(self) -> Worker:
        """The calling thread or task."""

    @abstractmethod
    def _has_one_connection(self) -> bool: ...

    @abstractmethod
    def _others_may_release(self) -> bool: ...

    @staticmethod
    @abstractmethod
    def _later(delay: float, chore: Chore) -> None: ...

    def _find_lease(self, own_only: bool = False) -> Lease | None:
        if not self._leases:
            return None
        worker, leases = self._worker(), self._leases[::-1]
        for lease in leases:
            if lease.worker is worker:
                return lease
        return leases[0] if leases and not own_only and self._others_may_release() else None

    def _lease(self) -> Lease:
        if lease := self._find_lease():
            return lease
        raise LockError(f"the lock {self.name!r} is not held")

    def _acquire(
        self,
        sleep: float | None,
        blocking: bool | None,
        blocking_timeout: float | None,
        label: str | bytes | None,
    ) -> Steps[bool]:
        if held := self._find_lease(own_only=True):
            if not held.left():
                # A new grant would hide the loss from the `with` block that relies on the old one.
                if held.open_blocks:
                    held.check()
                self._forget(held)
            elif self.thread_local and held.owner.pid == os.getpid():
                held.depth += 1
                return True

        wait = self.blocking_timeout if blocking_timeout is None else blocking_timeout
        if not (self.blocking if blocking is None else blocking):
            wait = 0
        wait_ends = monotonic() + (math.inf if wait is None else wait)

        worker = self._worker()
        # A lock that may be handed to another thread is no part of this thread's work.
        owner = (worker if self.thread_local else Worker()).claim(self._names)
        label = label or self._label
        owner_id = owner.id(self._encode(label) if label else None)
        try:
            grant = yield from self._request(owner_id, wait_ends, sleep or self.sleep)
        except GeneratorExit:
            raise
        except BaseException:
            # Whatever the error, an earlier copy of the request may have been queued or granted.
            yield from self._withdraw(owner, owner_id)
            raise
        if grant is None:
            if self._poll and wait != 0:
                yield from self._withdraw(owner, owner_id)
            else:
                owner.names.difference_update(self._names)
            return False
        lease = Lease(
            self.redis, self._names, worker, owner, owner_id, *grant, self._later, self.on_lost
        )
        self._leases.append(lease)
        lease.watch(self._renew)
        return True

    def _request(
        self, owner_id: bytes, wait_ends: float, sleep: float
    ) -> Steps[tuple[int, float] | None]:
        """Returns the token and the lease's deadline, or None once the wait is over."""

        def command() -> Command:
            options = self._terms + self._ttl()
            if (left := wait_ends - monotonic()) > 0 and self._poll:
                options += (b"QUEUE", _millis(sleep + _POLL_SLACK))
            elif left > 0:
                options += (b"WAIT", _millis(min(left, _LONGEST_WAIT)))
            return command_for("ACQUIRE", self._names, owner_id, *options)

        give_up = wait_ends + _RESEND_PATIENCE
        asked_again = False
        while True:
            sent, reply = yield from resend(command, give_up)
            now = monotonic()
            if reply:
                token, ttl_ms, waited_ms = reply
                deadline = sent + (waited_ms + ttl_ms) / 1000
                # redis-py resends unseen, which makes a lease look older than it is.
                if deadline - now > (0 if asked_again else ttl_ms / 2000):
                    return token, deadline
                if asked_again and now >= give_up:
                    raise LockLostError("the grant arrived after its lease")
                asked_again = True
            elif now >= wait_ends:
                return None
            elif self._poll:
                yield min(sleep, wait_ends - now)

    def _withdraw(self, owner: Owner, owner_id: bytes) -> Steps[None]:
        """Leaves the queue, and gives back what an unanswered request has won."""
        # If this fails too, an unseen grant lasts one lease.
        with contextlib.suppress(*FAILURES):
            if token := (yield ("LOCK.CANCEL", self._names[0], owner_id)):
                yield command_for("RELEASE", self._names, owner_id, token)
            # The next try keeps the owner's id, or the server could not see its deadlocks.
            owner.names.difference_update(self._names)

    def _enter(self) -> Steps[None]:
        if not (yield from self._acquire(None, None, None, None)):
            raise LockError(f"the lock {self.name!r} was not acquired in time")
        self._lease().open_blocks += 1

    def _exit(self) -> Steps[None]:
        try:
            lease = self._lease()
            lease.open_blocks -= 1
            yield from self._release(lease)
        except LockError as error:
            if self.raise_on_release_error:
                raise
            _log.warning("the lock %r was not held to the end: %r", self.name, str(error))

    def _release(self, lease: Lease) -> Steps[None]:
        lease.depth -= 1
        if lease.depth > 0:
            return lease.check()
        self._forget(lease)
        yield from lease.release()

    def _forget(self, lease: Lease) -> None:
        try:
            self._leases.remove(lease)
        except ValueError:
            return  # Another thread has released it.

    def _extend(self, lease: Lease, seconds: float, replace_ttl: bool) -> Steps[Literal[True]]:
        yield from lease.renew("TTL", _millis(seconds + (0 if replace_ttl else lease.left())))
        return True

    def _reacquire(self, lease: Lease) -> Steps[Literal[True]]:
        yield from lease.renew(*self._ttl())
        return True

    def _owned(self) -> Steps[bool]:
        lease = self._find_lease()
        return lease is not None and (yield from lease.confirm())

    def _locked(self) -> Steps[bool]:
        for name in self._names:
            info = yield from ask(("LOCK.INFO", name))
            if isinstance(info, list):
                info = dict(zip(info[::2], info[1::2], strict=True))
            if info.get("mode", info.get(b"mode")) not in ("free", b"free"):
                return True
            # That is how redis-py's lock looks.
            if self._mirror and info.get("other_key", info.get(b"other_key")):
                return True
        return False

    def _ttl(self) -> Command:
        return (b"TTL", _millis(self.timeout)) if self.timeout else ()


def _millis(seconds: float) -> int:
    return round(seconds * 1000) or int(seconds > 0)
