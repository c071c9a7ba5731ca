"""Five ways to fill an order when orders and stock cannot share a transaction.

Each takes stock before it confirms the order, so a crash in between strands an item and never
oversells one.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import fencepost
import pymysql
import redis
from pymysql.constants import CLIENT

STRIPES = 8


class StaleWrite(Exception):
    """The row has seen a larger token: somebody else has had the lock since."""


class Database:
    def __init__(self, socket: Path) -> None:
        # FOUND_ROWS counts a row that matched, even if the update left it as it was.
        connection = pymysql.connect(
            unix_socket=str(socket), autocommit=True, client_flag=CLIENT.FOUND_ROWS
        )
        self.cursor = connection.cursor()
        self.run("CREATE DATABASE IF NOT EXISTS shop")
        self.run("USE shop")

    def run(self, sql: str, *values: object) -> int:
        """Returns how many rows matched."""
        return self.cursor.execute(sql, values)

    def value(self, sql: str, *values: object) -> Any:
        self.run(sql, *values)
        return self.cursor.fetchall()[0][0]

    def fenced(self, sql: str, *values: object) -> None:
        if not self.run(sql, *values):
            raise StaleWrite(self.cursor.mogrify(sql, values))


class Shop:
    def __init__(self, root: Path, lease: float = 30) -> None:
        self.locks = redis.Redis(unix_socket_path=str(root / "locks/socket"))
        self.orders = Database(root / "orders/socket")
        self.stock = Database(root / "stock/socket")
        self.lease = lease
        #: Called between reading the stock and writing it, the worst place to stall.
        self.after_read: Callable[[], object] = lambda: None

    def reset(self, orders: int, items: int, rows: int = 1) -> None:
        """Makes new orders 0, 1, ..., and spreads the items evenly over so many rows of stock."""
        fence = "fence BIGINT NOT NULL DEFAULT 0"
        state = "state VARCHAR(9) NOT NULL DEFAULT 'new'"
        self.orders.run(f"CREATE OR REPLACE TABLE orders (id INT PRIMARY KEY, {state}, {fence})")
        self.stock.run(f"CREATE OR REPLACE TABLE stock (id INT PRIMARY KEY, items INT, {fence})")
        self.stock.run("CREATE OR REPLACE TABLE taken (order_id INT PRIMARY KEY)")
        self.orders.cursor.executemany("INSERT INTO orders (id) VALUES (%s)", range(orders))
        for row in range(rows):
            share = len(range(row, items, rows))
            self.stock.run("INSERT INTO stock (id, items) VALUES (%s, %s)", row, share)

    def sold(self) -> int:
        return int(self.orders.value("SELECT COUNT(*) FROM orders WHERE state = 'confirmed'"))

    def left(self) -> int:
        return int(self.stock.value("SELECT SUM(items) FROM stock"))

    def with_fencepost(self, order: int, row: int = 0) -> None:
        names = [f"order:{order}", f"stock:{row}"]
        lock = fencepost.Lock(self.locks, names, timeout=self.lease, raise_on_release_error=False)
        with lock:
            token = lock.token
            # Raise the fence before reading. Otherwise an earlier holder's write could still
            # land between this holder's read and its write.
            claim = "SET fence = %s WHERE id = %s AND fence <= %s"
            self.orders.fenced(f"UPDATE orders {claim}", token, order, token)
            self.stock.fenced(f"UPDATE stock {claim}", token, row, token)

            if (items := self._read(order, row)) is None:
                return
            mine = "WHERE id = %s AND fence = %s"
            if items > 0:
                self.stock.fenced(f"UPDATE stock SET items = %s {mine}", items - 1, row, token)
            self.orders.fenced(f"UPDATE orders SET state = %s {mine}", _state(items), order, token)

    def with_stripes(self, order: int) -> None:
        self.with_fencepost(order, row=order % STRIPES)

    def with_set_nx(self, order: int) -> None:
        """redis-py's own lock. It has no token to show to the database."""

        def lock(name: str) -> Any:
            return self.locks.lock(name, self.lease, sleep=0.01, raise_on_release_error=False)

        with lock(f"nx:order:{order}"), lock("nx:stock:0"):
            if (items := self._read(order, 0)) is None:
                return
            if items > 0:
                self.stock.run("UPDATE stock SET items = %s WHERE id = 0", items - 1)
            self._finish(order, items)

    def with_conditional_update(self, order: int) -> None:
        """No lock. An order that is delivered twice takes two items."""
        self._finish(order, self._take())

    def with_idempotency_key(self, order: int) -> None:
        """No lock, and safe to repeat: the key and the decrement commit together."""
        self.stock.run("BEGIN")
        repeated = not self.stock.run("INSERT IGNORE INTO taken VALUES (%s)", order)
        taken = repeated or self._take()
        self.stock.run("COMMIT" if taken else "ROLLBACK")
        self._finish(order, taken)

    def _read(self, order: int, row: int) -> int | None:
        """The items in stock, or None if the order has been dealt with."""
        state = self.orders.value("SELECT state FROM orders WHERE id = %s", order)
        items = self.stock.value("SELECT items FROM stock WHERE id = %s", row)
        self.after_read()
        return int(items) if state == "new" else None

    def _take(self) -> int:
        return self.stock.run("UPDATE stock SET items = items - 1 WHERE id = 0 AND items > 0")

    def _finish(self, order: int, items: int) -> None:
        self.orders.run("UPDATE orders SET state = %s WHERE id = %s", _state(items), order)


def _state(items: int) -> str:
    return "confirmed" if items > 0 else "sold out"
