"""Who is asking.

A thread or task keeps one owner id across its locks, which is how the server sees deadlocks and
lock order. But the server takes a second request under one id for a resend, so an id is never
used for a name that it may still hold.
"""

import os
import socket

#: Locks that were never released stay listed, so a long-lived thread starts afresh at some point.
_MOST_NAMES = 4096
_HOST = socket.gethostname()


class Owner:
    def __init__(self) -> None:
        self.pid = os.getpid()
        #: Names that the server may have, granted or queued, under this id.
        self.names: set[bytes] = set()
        self._suffix = f":{os.urandom(12).hex()}".encode()
        self._default_label = f"{_HOST}:{self.pid}".encode()

    def id(self, label: bytes | None) -> bytes:
        return (label or self._default_label) + self._suffix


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
