import pytest

from tests.kubernetes.support.helpers import ready
from tests.kubernetes.support.webhook import Webhook
from tests.real_node.node import NodeLab

# It takes long, and has a cluster of its own.
collect_ignore = ["chart"]


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with NodeLab(tmp_path_factory.mktemp("node")) as lab:
        Webhook(lab).wait_until_called()
        lab.servers["webhook"] = lab.test_processes.pop()  # It serves all tests.
        yield lab


@pytest.fixture
def lab(cluster):
    """The node without pods, the webhook, and no scheduler yet."""
    yield cluster
    for process in *cluster.test_processes, cluster.guest.daemons["kubelet"]:
        print(f"--- {process.log_path}\n{process.log()[-6000:]}")  # Shown when the test fails.
    cluster.reset()


@pytest.fixture
def api(lab):
    return lab.api


@pytest.fixture
def scheduler(lab):
    return ready(lab.start_scheduler())
