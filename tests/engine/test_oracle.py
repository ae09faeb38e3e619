from tests.engine.oracle import judge
from tests.engine.support.generators import over_seeds


def test_starts_evictions_and_explanations_agree_with_brute_force():
    seen = over_seeds(judge, 1500)
    kinds = (
        "started",
        "straddled",
        "waited: protected",
        "waited: no-victims",
        "preempted: guarantee",
        "preempted: priority",
    )
    assert all(seen[kind] > 5 for kind in kinds), seen
