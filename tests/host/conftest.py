from contextlib import closing

import pytest

from tests.host.support.server import Server


@pytest.fixture
def server(tmp_path):
    """One that is not started yet."""
    with closing(Server(tmp_path)) as server:
        yield server


def _shared(**machine):
    @pytest.fixture(scope="session")
    def started(tmp_path_factory):
        with closing(Server(tmp_path_factory.mktemp("server"))) as server:
            yield server.start(**machine)

    return started


real_server = _shared()
described_server = _shared(cpus=8, gpus=4)


@pytest.fixture
def host(real_server):
    """An idle server of this very machine."""
    yield real_server
    real_server.clear()


@pytest.fixture
def box(described_server):
    """An idle server that believes it has two sockets, each with four CPUs and two GPUs."""
    yield described_server
    described_server.clear()
