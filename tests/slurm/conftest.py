from contextlib import closing

import pytest

from tests.host.support.queues import PREEMPTING
from tests.host.support.server import Server
from tests.slurm.support import Commands


@pytest.fixture(scope="package")
def installed(tmp_path_factory):
    with closing(Server(tmp_path_factory.mktemp("slurm"))) as server:
        server.start("--grace", 30, cpus=8, gpus=4, config=PREEMPTING)
        yield server, Commands(server.folder / "slurm commands", server.env, None)


@pytest.fixture
def box(installed):
    """An idle server that believes it has eight CPUs and four GPUs."""
    yield installed[0]
    installed[0].clear()


@pytest.fixture
def slurm(installed, box, tmp_path):
    installed[1].folder = tmp_path
    return installed[1]
