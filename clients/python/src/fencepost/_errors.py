from redis import exceptions

_TRANSIENT_TYPES = (
    exceptions.AskError,
    exceptions.ClusterError,
    exceptions.ConnectionError,
    exceptions.ReadOnlyError,
    exceptions.TimeoutError,
    exceptions.TryAgainError,
)
_TRANSIENT_CODES = {"BUSY", "NOREPLICAS", "REDIRECT", "UNBLOCKED", "UNCONFIRMED"}
_REFUSALS = {"LOCKMODE", "POLICYDENIED", "POLICYFAULT", "QUEUEFULL"}

#: Everything that redis-py raises for a command.
FAILURES = (exceptions.RedisError, exceptions.RedisClusterException)


class LockLostError(exceptions.LockNotOwnedError):
    """The lease ended before it was released, so the work may have overlapped another's."""


class LockRefusedError(exceptions.LockError):
    """The server turned the request down. Asking again at once will not help."""

    @property
    def code(self) -> str:
        """DEADLOCK, LOCKMODE, POLICYDENIED, POLICYFAULT or QUEUEFULL."""
        return _code(self)


class DeadlockError(LockRefusedError):
    """Waiting would close a cycle, which the message spells out."""


def translate(error: Exception) -> Exception:
    """The module's own errors as exceptions of their own, and any other unchanged."""
    code = _code(error)
    if code == "NOTHELD":
        return LockLostError(str(error).removeprefix("NOTHELD "))
    if code == "DEADLOCK":
        return DeadlockError(str(error))
    if str(error).startswith("unknown command 'LOCK."):
        return exceptions.ResponseError("unknown command: the Fencepost module is not loaded")
    return LockRefusedError(str(error)) if code in _REFUSALS else error


def is_transient(error: BaseException) -> bool:
    """Whether the same command may succeed later, perhaps on another node."""
    if isinstance(error, exceptions.AuthenticationError):
        return False
    if isinstance(error, exceptions.RedisClusterException):
        # redis-py has one type for a cluster that is down and for names in different slots.
        return "same key slot" not in str(error)
    return isinstance(error, _TRANSIENT_TYPES) or _code(error) in _TRANSIENT_CODES


def _code(error: BaseException) -> str:
    return str(error).partition(" ")[0]
