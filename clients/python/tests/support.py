"""Real servers on loopback, and waiting for conditions."""

import os
import random
import signal
import socket
import subprocess
import time
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

ROOT = Path(__file__).resolve().parents[3]
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
MODULE = Path(os.environ.get("FENCEPOST_MODULE", TARGET / "release/libfencepost.so"))
FLAVORS = ["redis-7.0", "redis-8.8", "valkey-9.1"]
#: Only a failing test waits this long.
PATIENCE = 40


def eventually(probe):
    give_up = time.monotonic() + PATIENCE
    while not (value := probe()):
        assert time.monotonic() < give_up, "timed out"
        time.sleep(0.005)
    return value


def free_port():
    """Below the range from which the kernel picks ports for outgoing connections."""
    while True:
        port = random.randrange(5000, 10000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


class Server:
    def __init__(self, flavor, home, *args, config="", module=True):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        home.mkdir()
        (home / "server.conf").write_text(config)
        program = ROOT / ".tools" / flavor / "bin" / f"{flavor.split('-')[0]}-server"
        command = [program, "server.conf", "--bind", "127.0.0.1", "--port", str(self.port), *args]
        if module and "--sentinel" not in args:
            command += ["--loadmodule", MODULE, "--save", "", "--repl-diskless-sync-delay", "0"]
        self.process = subprocess.Popen(command, cwd=home)
        self.admin = self.client(protocol=2, decode_responses=True, retry=Retry(NoBackoff(), 0))
        eventually(self._answers)

    def _answers(self):
        assert self.process.poll() is None, "the server exited"
        try:
            return self.admin.ping()
        except redis.ConnectionError:
            return False

    def client(self, kind=redis.Redis, **options):
        return kind(host="127.0.0.1", port=self.port, **options)

    def call(self, *command):
        return self.admin.execute_command(*command)

    def stat(self, field):
        return self.admin.info("fencepost")[f"fencepost_{field}"]

    def await_waiters(self, count):
        eventually(lambda: self.stat("waiters") == count)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()
