"""Lock logic is written once, as generators that threads and asyncio both drive.

A generator yields a command and is sent the reply, or yields a number of seconds to sleep.
Whatever the driver catches meanwhile, a cancellation included, is thrown into it.
"""

from collections.abc import Callable, Generator
from time import monotonic
from typing import Any, TypeVar

from redis import exceptions

from fencepost._errors import FAILURES, is_transient, translate

T = TypeVar("T")
Command = tuple[str | bytes | int, ...]
Steps = Generator[Command | float, Any, T]

#: Short beside the 2 s for which the server keeps a disconnected waiter's place.
RETRY_PAUSE = 0.05
#: Long enough for a failover, short enough that a wrong address is reported.
LONGEST_OUTAGE = 30.0


def resend(command: Callable[[], Command], give_up: float) -> Steps[tuple[float, Any]]:
    """Sends what `command` builds until it is answered; returns when it was sent, and the reply."""
    last_contact = monotonic()
    while True:
        attempt = command()
        sent = monotonic()
        try:
            return sent, (yield attempt)
        except FAILURES as error:
            now = monotonic()
            # Silence is what a long wait sounds like.
            if isinstance(error, exceptions.TimeoutError) or now - sent > LONGEST_OUTAGE:
                last_contact = now
            elif is_transient(error) and now < give_up:
                yield RETRY_PAUSE
            if not is_transient(error) or now >= min(give_up, last_contact + LONGEST_OUTAGE):
                if (own := translate(error)) is not error:
                    raise own from None
                raise


def ask(command: Command, patience: float = 2.0) -> Steps[Any]:
    _, reply = yield from resend(lambda: command, monotonic() + patience)
    return reply


def command_for(verb: str, names: tuple[bytes, ...], *arguments: str | bytes | int) -> Command:
    """`LOCK.<verb> name ...`, or its form for a set."""
    if len(names) == 1:
        return (f"LOCK.{verb}", *names, *arguments)
    return (f"LOCK.M{verb}", len(names), *names, *arguments)
