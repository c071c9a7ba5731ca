"""One grant: how long it may be relied on, and the watchdog that renews it.

Loss is read from the clock, so a renewal that hangs cannot delay the notice. Once lost, a lease
stays lost.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

from fencepost._errors import FAILURES, LockLostError
from fencepost._owner import Owner, Worker
from fencepost._steps import LONGEST_OUTAGE, Command, Steps, ask, command_for, resend

#: Keeps a refused or nearly ended lease from being renewed in a tight loop.
_SHORTEST_PAUSE = 0.01


@dataclass(slots=True)
class Chore:
    """Background work on a lease. The reference is weak: a lock that the program has dropped is
    not renewed."""

    lease: "weakref.ref[Lease]"
    steps: Callable[["Lease"], Steps[None]]

    def target(self) -> "Lease | None":
        lease = self.lease()
        return None if lease is None or lease.ended else lease


@dataclass(eq=False)
class Lease:
    client: object
    names: tuple[bytes, ...]
    worker: Worker
    owner: Owner
    owner_id: bytes
    token: int
    deadline: float
    #: Runs a chore in the background, after so many seconds.
    later: Callable[[float, Chore], None]
    on_lost: Callable[[LockLostError], object] | None
    depth: int = 1
    #: How many of those acquisitions are `with` blocks.
    open_blocks: int = 0
    ended: bool = False
    _lost: str | None = None
    _trouble: str = "no renewal was confirmed"
    _ending: threading.Lock = field(default_factory=threading.Lock)

    def watch(self, renew: bool) -> None:
        if renew:
            self._after(self.left() / 3, Lease._start_watchdog)
        elif self.on_lost:
            self._after(self.left(), Lease._expire)

    def left(self) -> float:
        """Seconds for which the lock may still be relied on."""
        left = self.deadline - monotonic()
        if left <= 0:
            self._end(f"the lease ran out: {self._trouble}")
        return 0.0 if self.ended else left

    def check(self) -> None:
        if not self.left():
            raise LockLostError(self._lost or "already released")

    def renew(self, *options: str | bytes | int) -> Steps[None]:
        def command() -> Command:
            self.check()
            return self._command("RENEW", *options)

        try:
            sent, left_ms = yield from resend(command, self.deadline)
        except LockLostError as error:
            self._end(str(error))
            raise
        self.check()
        self.deadline = max(self.deadline, sent + left_ms / 1000)

    def confirm(self) -> Steps[bool]:
        """Asks the server whether the grant still stands."""
        try:
            for name in self.names:
                yield from ask(("LOCK.CHECK", name, self.token))
        except LockLostError as error:
            self._end(str(error))
        return self.left() > 0

    def release(self) -> Steps[None]:
        patience = min(self.left(), LONGEST_OUTAGE)
        self._end(None)
        try:
            yield from ask(self._command("RELEASE"), patience)
        except LockLostError as error:
            self._lost = str(error)
        except FAILURES:
            if self._lost is None:
                raise
        except GeneratorExit:
            raise
        except BaseException:
            # Cancelled or interrupted, perhaps before the command had gone out.
            with contextlib.suppress(*FAILURES):
                yield self._command("RELEASE")
            raise
        else:
            self.owner.names.difference_update(self.names)
        if self._lost is not None:
            raise LockLostError(self._lost)

    def _start_watchdog(self) -> Steps[None]:
        self._after(self.left(), Lease._expire)
        yield from self._keep_alive()

    def _keep_alive(self) -> Steps[None]:
        try:
            yield from self.renew()
        except FAILURES as error:
            # A refusal leaves the lease running, and may be lifted before it ends.
            self._trouble = str(error)
        self._after(max(self.left() / 3, _SHORTEST_PAUSE), Lease._keep_alive)

    def _expire(self) -> Steps[None]:
        self._after(self.left(), Lease._expire)
        yield from ()

    def _after(self, delay: float, steps: Callable[["Lease"], Steps[None]]) -> None:
        if not self.ended:
            self.later(delay, Chore(weakref.ref(self), steps))

    def _end(self, lost: str | None) -> None:
        with self._ending:
            if self.ended:
                return
            self._lost, self.ended = lost, True
        if lost is not None and self.on_lost:
            self.on_lost(LockLostError(lost))

    def _command(self, verb: str, *options: str | bytes | int) -> Command:
        return command_for(verb, self.names, self.owner_id, self.token, *options)
