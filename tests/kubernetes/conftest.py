import pytest

from tests.kubernetes.support.fake_kubelet import Kubelet
from tests.kubernetes.support.faults import Relay
from tests.kubernetes.support.lab import Lab
from tests.kubernetes.support.webhook import Webhook


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture
def lab(control_plane):
    """An empty cluster with Moorage's chart installed, and none of its processes running."""
    yield control_plane
    for process in control_plane.test_processes:
        print(f"--- {process.log_path}\n{process.log()[-6000:]}")  # Shown when the test fails.
    control_plane.reset()


@pytest.fixture
def api(lab):
    return lab.api


@pytest.fixture
def kubelet(lab):
    kubelet = Kubelet(lab.api)
    yield kubelet
    kubelet.stop()


@pytest.fixture
def relay(lab):
    with Relay(lab) as relay:
        yield relay


@pytest.fixture
def scheduler(lab):
    """`moorage serve --kubernetes`. A test that must prepare the cluster first calls `lab.start_scheduler`."""
    return lab.start_scheduler()


@pytest.fixture
def webhook(lab):
    """`moorage webhook`, called by the API server. It takes over foreign pods and refuses bad input, as it should."""
    return Webhook(lab).wait_until_called()


@pytest.fixture(autouse=True)
def as_installed(request):
    """A cluster has its webhook running, unless the test is marked `without_webhook`."""
    if "lab" in request.fixturenames and not request.node.get_closest_marker("without_webhook"):
        request.getfixturevalue("webhook")
