"""Fair, fenced, leased locks for redis-py.

    with client.lock("order:42", lock_class=fencepost.Lock) as lock:
        save(order, fence=lock.token)

`fencepost.asyncio.Lock` is the same for `redis.asyncio`.
"""

from fencepost._errors import DeadlockError, LockLostError, LockRefusedError
from fencepost._sync import Lock

__all__ = ["DeadlockError", "Lock", "LockLostError", "LockRefusedError"]
