import json
import os
import queue
import re
import time

import pytest
import redis
from fencepost import DeadlockError, Lock, LockLostError, LockRefusedError
from redis.backoff import NoBackoff
from redis.exceptions import LockError, LockNotOwnedError
from redis.retry import Retry
from support import PATIENCE, TARGET, eventually


def take_turn(lock):
    with lock:
        return lock.token


@pytest.mark.parametrize("options", [{"protocol": 2}, {"protocol": 3, "decode_responses": True}])
@pytest.mark.parametrize("lock_class", [None, Lock])
def test_a_redis_py_program_runs_with_either_lock_class(any_server, lock_class, options):
    client = any_server.client(**options)
    lock, rival = (client.lock("job", timeout=20, lock_class=lock_class) for _ in range(2))
    assert not lock.locked() and not lock.owned()
    with lock:
        assert lock.owned() and rival.locked() and not rival.owned()
        assert not rival.acquire(blocking=False)
        assert not rival.acquire(blocking_timeout=0.05)
        assert lock.extend(5) and lock.reacquire()
        with pytest.raises(LockError), client.lock("job", blocking=False, lock_class=lock_class):
            pytest.fail("two holders")
    with pytest.raises(LockError):
        lock.release()
    assert rival.acquire(blocking=False)
    client.delete("job")
    any_server.call("LOCK.PURGE", "job")
    with pytest.raises(LockNotOwnedError):
        rival.release()


def test_extend_adds_to_the_lease_or_replaces_it(server):
    with Lock(server.client(), "job", timeout=100) as lock:
        lock.extend(100)
        assert 160_000 < server.call("LOCK.CHECK", "job", lock.token) <= 200_000
        lock.extend(300, replace_ttl=True)
        assert 260 < lock.remaining() <= 300


def test_the_watchdog_keeps_a_lock_past_its_first_lease(any_server):
    with Lock(any_server.client(), "job", timeout=2) as lock:
        eventually(lambda: any_server.stat("renewals") >= 4)
        assert lock.owned()


def test_a_dropped_lock_is_not_renewed(server):
    assert Lock(server.client(), "job", timeout=1).acquire()
    eventually(lambda: server.stat("expiries") == 1)


def test_a_holder_whose_lease_ran_out_is_told_and_harms_nobody(any_server):
    notices = queue.Queue()
    lock = Lock(any_server.client(), "job", timeout=0.5, renew=False, on_lost=notices.put)
    lock.acquire()
    with Lock(any_server.client(), "job") as successor:
        assert "ran out" in str(notices.get(timeout=PATIENCE))
        assert successor.token > lock.token
        assert lock.remaining() == 0 and not lock.owned()
        for action in (lock.check, lock.reacquire, lock.release):
            with pytest.raises(LockLostError):
                action()
        assert successor.owned()
    assert notices.empty()


def test_a_revoked_lock_is_reported_with_the_cause(server):
    notices = queue.Queue()
    lock = Lock(server.client(), "job", timeout=3, on_lost=notices.put)
    with pytest.raises(LockLostError, match="revoked"), lock:
        server.call("LOCK.REVOKE", "job", lock.token)
        assert "revoked" in str(notices.get(timeout=PATIENCE))


def test_loss_is_reported_while_the_renewal_hangs(server):
    notices = queue.Queue()
    lock = Lock(server.client(socket_timeout=None), "job", timeout=1, on_lost=notices.put)
    lock.acquire()
    server.freeze()
    assert isinstance(notices.get(timeout=PATIENCE), LockLostError)
    server.thaw()
    with pytest.raises(LockLostError):
        lock.release()


def test_reentry_is_counted_for_the_holding_thread_only(server, background):
    lock = Lock(server.client(), "job")
    with lock:
        token = lock.token
        assert take_turn(lock) == token
        assert lock.owned()
        assert not background(lock.acquire, blocking=False).result()
        with pytest.raises(LockError, match="not held"):
            background(lock.release).result()
    assert not lock.locked()


def test_a_lock_that_is_not_thread_local_is_handed_over_and_never_reentered(server, background):
    lock = Lock(server.client(), "job", thread_local=False)
    assert lock.acquire() and not lock.acquire(blocking=False)
    background(lock.release).result()
    assert not lock.locked()


def test_equal_labels_still_exclude_each_other(server):
    first, second = (Lock(server.client(), "job", label="cron") for _ in range(2))
    assert first.acquire() and not second.acquire(blocking=False)
    assert "cron:" in str(server.call("LOCK.INFO", "job"))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_another_owner_with_its_own_watchdog(server):
    with Lock(server.client(), "job") as lock:
        if (child := os.fork()) == 0:
            code = 1
            try:
                with Lock(server.client(), "own", timeout=2):
                    time.sleep(2.5)
                code = int(lock.acquire(blocking=False))
            finally:
                os._exit(code)
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("retries", [0, 100])
def test_a_wait_longer_than_the_socket_timeout_keeps_its_place(server, background, retries):
    impatient = server.client(socket_timeout=0.5, retry=Retry(NoBackoff(), retries))
    with Lock(server.client(), "job"):
        first = background(take_turn, Lock(impatient, "job", timeout=2, label="first"))
        server.await_waiters(1)
        second = background(take_turn, Lock(server.client(), "job", label="second"))
        server.await_waiters(2)
        connections = server.admin.info()["total_connections_received"]
        eventually(lambda: server.admin.info()["total_connections_received"] >= connections + 5)
        queued = str(server.call("LOCK.INFO", "job"))
        assert queued.index("first:") < queued.index("second:")
    assert first.result(PATIENCE) != second.result(PATIENCE)


def test_threads_that_share_one_connection_do_not_block_the_holder(server, background):
    client = server.client(single_connection_client=True)
    with Lock(client, "job") as lock:
        token = lock.token
        assert not Lock(client, "job").acquire(blocking_timeout=0.2)
        assert server.stat("waiters") == 0
        waiter = background(take_turn, Lock(client, "job"))
        server.await_waiters(1)
        assert lock.reacquire()
    assert waiter.result(PATIENCE) > token


def test_sets_readers_and_permits(server):
    client = server.client()

    def taken(name, **terms):
        return Lock(client, name, **terms).acquire(blocking=False)

    with Lock(client, ["b", b"\xff\x00", "b"]) as both:
        assert both.reacquire() and both.owned()
        assert not taken("b") and not taken(b"\xff\x00")
    assert taken("b")
    assert taken("doc", shared=True) and taken("doc", shared=True) and not taken("doc")
    assert [taken("pool", limit=2) for _ in range(3)] == [True, True, False]


def test_a_thread_is_one_owner_so_deadlocks_are_seen(server, background):
    client = server.client()

    def y_then_x():
        with Lock(client, "y"), Lock(client, "x"):
            return "finished"

    with Lock(client, "x"):
        other = background(y_then_x)
        server.await_waiters(1)
        with pytest.raises(DeadlockError) as refusal:
            Lock(client, "y").acquire()
        assert refusal.value.code == "DEADLOCK"
    assert other.result(PATIENCE) == "finished"


def test_a_policy_refuses_with_its_reason_and_a_hold_cap_ends_the_watchdog(server):
    rules = [{"prefix": "capped", "hold_max_ms": 3000}, {"prefix": "old", "freeze": "moving house"}]
    module = (TARGET / "policies/rules.wasm").read_bytes()
    server.call("LOCK.POLICY", "LOAD", "CONFIG", json.dumps({"rules": rules}), module)
    with pytest.raises(LockRefusedError, match="moving house") as refusal:
        Lock(server.client(), "old").acquire()
    assert refusal.value.code == "POLICYDENIED"

    notices = queue.Queue()
    lock = Lock(server.client(), "capped", timeout=2, on_lost=notices.put)
    lock.acquire()
    assert re.search("POLICYDENIED|expired", str(notices.get(timeout=PATIENCE)))


def test_bad_requests_fail_at_once(server):
    client = server.client()
    with pytest.raises(redis.ResponseError, match=r"(?i)ttl"):
        Lock(client, "job", timeout=-1).acquire()
    with pytest.raises(redis.AuthenticationError):
        Lock(
            server.client(username="nobody", password="wrong", retry=Retry(NoBackoff(), 0)), "job"
        ).acquire()
    with pytest.raises(ValueError, match="at least one name"):
        Lock(client, [])
    with pytest.raises(ValueError, match="exclude each other"):
        Lock(client, "job", shared=True, limit=2)


def test_an_unseen_grant_is_given_back_when_the_resend_is_refused(server):
    class LosesTheGrant(redis.Redis):
        def execute_command(self, *command, **options):
            reply = super().execute_command(*command, **options)
            if command[0] == "LOCK.ACQUIRE":
                server.call("ACL", "SETUSER", "default", "-lock.acquire")
                raise redis.ConnectionError("the reply was lost")
            return reply

    with pytest.raises(redis.exceptions.NoPermissionError):
        Lock(server.client(LosesTheGrant), "job").acquire()
    assert (server.stat("grants"), server.stat("locks")) == (1, 0)


def test_deadlocks_are_still_seen_after_a_request_was_withdrawn(server, background):
    client = server.client()
    server.call("LOCK.ACQUIRE", "y", "other", "TTL", 600_000)
    with Lock(client, "x"):
        assert not Lock(client, "y", poll=True).acquire(blocking_timeout=0.05)
        other = background(server.call, "LOCK.ACQUIRE", "x", "other", "WAIT", 60_000)
        server.await_waiters(1)
        for _ in range(2):
            with pytest.raises(DeadlockError):
                Lock(client, "y").acquire(blocking_timeout=5)
    assert other.result(PATIENCE)


def test_reentry_does_not_hide_a_loss(server):
    lock = Lock(server.client(), "job", timeout=0.3, renew=False)
    with pytest.raises(LockLostError), lock:
        eventually(lambda: not lock.remaining())
        with lock:
            pytest.fail("re-entered a lost lock")
    # Outside `with`, a program may let a lease run out and take another, as with redis-py.
    assert lock.acquire()
    eventually(lambda: not lock.remaining())
    assert lock.acquire()


def test_a_server_without_the_module_is_named_as_the_cause(start):
    server = start(module=False)
    with pytest.raises(redis.ResponseError, match="module is not loaded"):
        Lock(server.client(), "job").acquire()
