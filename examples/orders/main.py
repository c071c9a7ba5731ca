"""Freezes a lock's holder past its lease, then measures five ways to sell one product."""

import argparse
import logging
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Barrier

import servers
from shop import STRIPES, Shop, StaleWrite

Way = Callable[[Shop, int], None]

WAYS: dict[str, Way] = {
    "SET NX locks, no fence": Shop.with_set_nx,
    "Fencepost set lock, fenced": Shop.with_fencepost,
    f"The same, on {STRIPES} stripes": Shop.with_stripes,
    "Conditional UPDATE": Shop.with_conditional_update,
    "Idempotency key": Shop.with_idempotency_key,
}
REJECTED = 3
# A forked child would share the parent's database connections.
processes = multiprocessing.get_context("spawn")


def expect(condition: bool, otherwise: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {otherwise}")


def frozen_buyer(root: Path, way: Way) -> None:
    logging.disable()  # Both locks warn of the loss, but only after the write.
    shop = Shop(root, lease=1)
    shop.after_read = lambda: os.kill(os.getpid(), signal.SIGSTOP)
    try:
        way(shop, 0)
        print("  A wakes up and writes. The database accepts it.")
    except StaleWrite as statement:
        print(f"  A wakes up and writes. No row matches:\n    {statement}")
        sys.exit(REJECTED)


def freeze(root: Path, way: Way) -> tuple[int, int | None]:
    """Two buyers want the last item. Returns how many were sold, and how A's process ended."""
    shop = Shop(root)
    shop.reset(orders=2, items=1)
    buyer = processes.Process(target=frozen_buyer, args=(root, way))
    buyer.start()
    assert buyer.pid is not None
    try:
        event = os.waitid(os.P_PID, buyer.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        expect(event is not None and event.si_code == os.CLD_STOPPED, "buyer A ended early")
        print("  A takes the lock for 1 s, reads that 1 item is left, and is frozen (SIGSTOP).")
        way(shop, 1)
        print("  A's lease ends. B takes the lock and buys the item.")
    finally:
        os.kill(buyer.pid, signal.SIGCONT)
        buyer.join()
    print(f"  Sold {shop.sold()} of 1.\n")
    return shop.sold(), buyer.exitcode


def buy(root: Path, way: Way, orders: range, start: Barrier) -> tuple[float, float, float]:
    """Returns when this buyer began, when it ended, and its slowest order."""
    shop = Shop(root)
    start.wait(timeout=60)
    began, slowest = time.monotonic(), 0.0
    for order in orders:
        placed = time.monotonic()
        way(shop, order)
        slowest = max(slowest, time.monotonic() - placed)
    return began, time.monotonic(), slowest


def rush(root: Path, orders: int, buyers: int) -> None:
    items = orders * 9 // 10
    print(f"{buyers} buyers place {orders} orders for {items} items.\n")
    print(f"  {'':28}{'orders/s':>9}{'slowest':>11}{'sold':>7}{'left':>6}")
    shop = Shop(root)
    with processes.Manager() as manager, ProcessPoolExecutor(buyers, processes) as pool:
        start = manager.Barrier(buyers)
        for name, way in WAYS.items():
            shop.reset(orders, items, rows=STRIPES if way is Shop.with_stripes else 1)
            shares = [range(first, orders, buyers) for first in range(buyers)]
            jobs = [pool.submit(buy, root, way, share, start) for share in shares]
            began, ended, slowest = zip(*(job.result() for job in jobs), strict=True)
            rate, sold, left = orders / (max(ended) - min(began)), shop.sold(), shop.left()
            print(f"  {name:28}{rate:9.0f}{max(slowest) * 1000:8.0f} ms{sold:7}{left:6}")
            expect((sold, left) == (items, 0), f"{name} did not sell exactly the stock")


def redeliver(root: Path) -> None:
    shop = Shop(root)
    for way in (Shop.with_fencepost, Shop.with_idempotency_key):
        shop.reset(orders=1, items=2)
        way(shop, 0)
        way(shop, 0)
        expect((shop.sold(), shop.left()) == (1, 1), f"{way.__name__} filled an order twice")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="run.sh", description=__doc__)
    parser.add_argument("--module", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--orders", type=positive, default=400, help="for each way (400)")
    parser.add_argument("--buyers", type=positive, default=8, help="processes (8)")
    options = parser.parse_args()
    # Unwinds, so that the servers are stopped.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))

    with servers.running(options.module) as root:
        print("With a SET NX lock:")
        expect(freeze(root, Shop.with_set_nx) == (2, 0), "SET NX was expected to oversell")
        print("With a Fencepost lock and a fence column:")
        expect(freeze(root, Shop.with_fencepost) == (1, REJECTED), "the stale write got through")
        redeliver(root)
        rush(root, options.orders, options.buyers)


if __name__ == "__main__":
    main()
