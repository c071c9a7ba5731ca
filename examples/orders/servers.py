"""Redis and two MariaDB servers, on Unix sockets in a private temporary directory."""

import getpass
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

_START_SECONDS = 60


@contextmanager
def running(module: Path) -> Iterator[Path]:
    """Yields the directory, in which NAME/socket leads to `locks`, `orders` and `stock`."""
    redis = ["redis-server", "--port", "0", "--save", "", "--loadmodule", str(module.resolve())]
    # With no accounts and no network, the directory's permissions are the login.
    mariadb = ["mariadbd", "--no-defaults", "--skip-networking", "--skip-grant-tables"]
    mariadb += [f"--user={getpass.getuser()}", "--innodb-log-file-size=16M"]
    with tempfile.TemporaryDirectory(prefix="orders-") as name, ExitStack() as stack:
        root = Path(name)
        stack.enter_context(_server(root / "locks", [*redis, "--unixsocket", "socket"]))
        for home in (root / "orders", root / "stock"):
            places = [f"--datadir={home}", f"--tmpdir={home}", f"--socket={home}/socket"]
            stack.enter_context(_server(home, [*mariadb, *places]))
        yield root


@contextmanager
def _server(home: Path, command: list[str]) -> Iterator[None]:
    home.mkdir()
    log = home / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=home, stdout=output, stderr=output)
    try:
        give_up = time.monotonic() + _START_SECONDS
        while not _listens(home / "socket"):
            if process.poll() is not None or time.monotonic() > give_up:
                raise SystemExit(f"{command[0]} did not start:\n{log.read_text()}")
            time.sleep(0.02)
        yield
    finally:
        process.kill()
        process.wait()


def _listens(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0
