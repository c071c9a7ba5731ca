"""Who is asking.

A thread or task keeps one owner id across its locks, which is how the server sees deadlocks and
lock order. But the server takes a second request under one id for a resend, so an id is never
used for a name that it may still hold.
"""

import os
import socket
from dataclasses import dataclass, field

#: Locks that were never released stay listed, so a long-lived thread starts afresh at some point.
_MOST_NAMES = 4096
_HOST = socket.gethostname()


@dataclass
class Owner:
    suffix: str = field(default_factory=lambda: os.urandom(12).hex())
    pid: int = field(default_factory=os.getpid)
    #: Names that the server may have, granted or queued, under this id.
    names: set[bytes] = field(default_factory=set)

    def id(self, label: bytes | None) -> bytes:
        return b":".join((label or f"{_HOST}:{self.pid}".encode(), self.suffix.encode()))


class Worker:
    """A thread or a task."""

    def __init__(self) -> None:
        self._owner = Owner()

    def claim(self, names: tuple[bytes, ...]) -> Owner:
        in_use = self._owner.names
        forked = self._owner.pid != os.getpid()
        if forked or len(in_use) > _MOST_NAMES or not in_use.isdisjoint(names):
            self._owner = Owner()
        self._owner.names.update(names)
        return self._owner
