from tests.engine.oracle import LEAVES, Case, judge
from tests.engine.support.generators import over_seeds
from tests.engine.support.harness import World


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


def evictions_stop(seed):
    """Work that never ends, in queues that guarantee cores, GPUs or both, and with every right to preempt."""
    case = Case(seed)
    cluster = [case.config(*case.sample(LEAVES, 2)), *map(case.node, ("n0", "n1", "n2")[: case.randint(1, 3)])]
    jobs = [case.job(f"j{at}", case.choice(LEAVES), case.random() < 0.3, at * case.randrange(2)) for at in range(12)]
    world = World(cluster, sorted(jobs, key=lambda job: job.at), checked=False, shutdown=case.choice((0, 20)))
    evictions = len(world.until(3000).victims())
    assert len(world.until(4000).victims()) == evictions, "evictions go on"
    return {"evictions": evictions}


def test_evictions_stop():
    assert over_seeds(evictions_stop, 150)["evictions"] > 100
