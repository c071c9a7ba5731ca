"""One thread that starts chores when they are due. Most locks are released before their first
renewal, and so never pay for a thread of their own."""

import heapq
import itertools
import threading
from collections.abc import Callable
from time import monotonic

from fencepost._lease import Chore


class Timer:
    def __init__(self, perform: Callable[[Chore], None]) -> None:
        self._perform = perform
        self.reset()

    def reset(self) -> None:
        """Forgets everything, as a forked child must: it has neither the thread nor the locks."""
        self._due: list[tuple[float, int, Chore]] = []
        self._order = itertools.count()
        self._changed = threading.Condition()
        self._started = False

    def later(self, delay: float, chore: Chore) -> None:
        entry = (monotonic() + delay, next(self._order), chore)
        with self._changed:
            # The newest is often a lock that has been released, and a heap can lose its last item.
            while len(self._due) > 1 and not self._due[-1][2].target():
                self._due.pop()
            heapq.heappush(self._due, entry)
            if not self._started:
                threading.Thread(target=self._run, name="fencepost-timer", daemon=True).start()
                self._started = True
            elif self._due[0] is entry:
                self._changed.notify()

    def _run(self) -> None:
        while True:
            chore = self._next()
            try:
                # A thread each, so that a silent server holds up no other lock.
                threading.Thread(target=self._perform, args=(chore,), daemon=True).start()
            except RuntimeError:
                self.later(0.1, chore)

    def _next(self) -> Chore:
        with self._changed:
            while True:
                # The last one stays as the alarm, or every acquire would have to wake this thread.
                while len(self._due) > 1 and not self._due[0][2].target():
                    heapq.heappop(self._due)
                if not self._due:
                    self._changed.wait()
                elif (delay := self._due[0][0] - monotonic()) > 0:
                    self._changed.wait(delay)
                elif (chore := heapq.heappop(self._due)[2]).target():
                    return chore
