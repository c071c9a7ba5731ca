from concurrent.futures import ThreadPoolExecutor

import pytest
from support import FLAVORS, Server


@pytest.fixture
def start(tmp_path):
    servers = []

    def start(*args, flavor="redis-8.8", **options):
        servers.append(Server(flavor, tmp_path / str(len(servers)), *args, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


@pytest.fixture
def server(start):
    return start()


@pytest.fixture(params=FLAVORS)
def any_server(start, request):
    return start(flavor=request.param)


@pytest.fixture
def background():
    """Runs a function on another thread, and returns its future."""
    pool = ThreadPoolExecutor(8)
    yield pool.submit
    pool.shutdown(wait=False)
