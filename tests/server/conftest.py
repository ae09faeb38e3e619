import pytest

from tests.server.support.harness import TWO_TEAMS, Server, config, gpu_node, job


@pytest.fixture
def empty():
    with Server() as server:
        yield server


@pytest.fixture
def busy(empty):
    """At 100 s: team-b has taken its guarantee back from team-a, whose other work waits."""
    empty.apply(config(TWO_TEAMS), gpu_node("node1"))
    empty.apply(job("sweep", count=4, time_limit=3600), at=10)
    empty.apply(job("train", "root.team-b", gpus=2, user="user2", time_limit=600), at=20)
    empty.apply(job("later", gpus=2, time_limit=60), job("lost", "root.nowhere"), at=90)
    empty.apply(at=100)
    return empty
