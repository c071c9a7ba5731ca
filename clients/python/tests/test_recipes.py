"""The code in the manual, run as it is printed."""

import os
import re
import subprocess
import sys

import pytest
import redis
from fencepost import Lock
from support import PATIENCE, ROOT


def blocks(page, language):
    found = re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    assert found
    return found


def test_the_ioredis_recipe(any_server):
    where = {"REDIS_URL": any_server.url, "REDIS_PID": str(any_server.process.pid)}
    script = ROOT / "clients/ioredis/recipe.test.js"
    subprocess.run(["node", script], env=os.environ | where, check=True, timeout=2 * PATIENCE)


def test_the_guarded_write_recipe_refuses_a_stale_holder(any_server):
    client = any_server.client()
    write = client.register_script(blocks("protocol.md", "lua")[0])
    keys = ["lock:{order:42}", "{order:42}"]
    stale = client.execute_command("LOCK.ACQUIRE", keys[0], "slow", "TTL", 50)[0]
    with Lock(client, keys[0]) as lock:
        write(keys, [lock.token, "fresh"])
        with pytest.raises(redis.ResponseError, match="NOTHELD"):
            write(keys, [stale, "stale"])
    assert client.get(keys[1]) == b"fresh"


@pytest.mark.parametrize("example", blocks("clients.md", "python"), ids=["threads", "asyncio"])
def test_the_python_examples(server, example):
    source = example.replace("redis://127.0.0.1:6379", server.url)
    assert source != example
    printed = subprocess.check_output([sys.executable, "-c", source], text=True, timeout=PATIENCE)
    assert re.search(r"token \d{16}", printed)


def test_pip_installs_a_typed_package(server, tmp_path):
    target = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target]
    subprocess.run([*pip, ROOT / "clients/python"], check=True)
    assert (target / "fencepost/py.typed").exists()
    program = f"""
import fencepost, redis
with redis.Redis.from_url({server.url!r}).lock("job", lock_class=fencepost.Lock):
    print(fencepost.__file__)
"""
    used = subprocess.check_output([sys.executable, "-c", program], cwd=target, text=True)
    assert used.startswith(str(target))
    assert server.stat("grants") == 1
