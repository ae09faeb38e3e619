import pytest

from moorage.engine.partition import transitions
from tests.engine import faults
from tests.engine.support import audit, builders
from tests.engine.support.harness import World


@pytest.mark.parametrize("seed", range(8))
def test_all_feasible_work_runs_after_faults(seed):
    assert faults.run_episode(seed, check_every=1 if seed < 3 else 20) > faults.EPISODE


def test_a_seed_plays_the_same_however_often_it_is_checked():
    assert faults.run_episode(8, check_every=3) == faults.run_episode(8, check_every=1000)


def test_episodes_are_spread_over_processes(capsys):
    assert faults.run_episodes(first_seed=0, events=2000, check_every=50, jobs=2) == []
    assert capsys.readouterr().out.endswith(": 0 failed\n")


@pytest.mark.parametrize("field", ["used", "running_job_ids"])
def test_the_quick_check_sees_a_wrong_quota(field):
    world = World(*builders.nodes(4), builders.config(), builders.job("j"))
    queue = world.engine.job("j").queue
    setattr(queue, field, {"used": queue.used + 1, "running_job_ids": {**queue.running_job_ids, "ghost": None}}[field])
    with pytest.raises(AssertionError, match=r"root\.a"):
        audit.quick_recount(world.engine, world.runs)


def test_memory_stays_flat_under_churn(monkeypatch):
    monkeypatch.setattr(transitions, "PAST_JOBS_KEPT", 20)
    of_other_tests = faults.records_alive()
    sizes = list(faults.churn(days=2, measure=faults.records_alive))
    assert sizes[-1][0] > 5000
    assert max(alive for _, alive in sizes) < of_other_tests + 1000
