"""The engine against the reference scheduler, and against itself when it is sliced and questioned."""

from collections import Counter

from moorage.engine.loop import victim_indexing
from moorage.model.decisions import Notice
from tests.engine.support import audit, builders
from tests.engine.support.generators import EVERYTHING, EventGenerator, over_seeds
from tests.engine.support.harness import World
from tests.engine.support.reference import Reference


def acts(world):
    return [decision for decision in world.log if not isinstance(decision, Notice)]


def decides_as_the_reference(seed):
    events = EventGenerator(seed).script(50)
    world = World(*events, shutdown=5, checked=seed % 4 == 0).until()
    reference = World(*events, shutdown=5, engine=Reference(), checked=False).until()
    if acts(world) != reference.log and reference.engine.met_a_near_tie:
        return {"excused": 1}
    assert acts(world) == reference.log
    audit.emptiness(world.apply(*map(builders.cancel, world.engine.partitions["default"].jobs)))
    return Counter(type(decision).__name__ for decision in world.log) + reference.engine.seen


def test_a_holder_is_found_that_an_elastic_task_has_moved_forward_within_a_round():
    assert decides_as_the_reference(285)["Place"]


def test_a_quota_holds_nothing_back_for_a_holder_that_maxapplications_has_come_to_refuse():
    assert decides_as_the_reference(622)["held by a quota"]


def test_what_a_quota_held_back_tries_again_once_its_job_has_a_slot():
    assert decides_as_the_reference(732)["held by a quota"]


def test_the_engine_decides_as_the_reference_does():
    seen = over_seeds(decides_as_the_reference, 100)
    assert seen["excused"] <= 2
    assert min(seen[kind] for kind in ("Place", "Lost", "Drop", "Reject", "RejectConfig", "Preempt")) > 0, seen
    assert min(seen[kind] for kind in ("known start", "unknown start", "stalled", "held back")) > 0, seen


class Curious(World):
    def check(self):
        self.engine.check()
        if len(self.log) % 3 == 0:
            list(self.engine.survey())
            for job in list(self.engine.partitions["default"].jobs)[-4:]:
                self.engine.explain(job)
            self.engine.memory()


def is_the_same_however_sliced(seed):
    events = EventGenerator(seed, EVERYTHING).script(40)
    whole = World(*events, shutdown=5, checked=False).until(10**7).log
    assert World(*events, shutdown=5, budget=1 + seed % 3, checked=False).until(10**7).log == whole
    return {"decisions": len(whole)}


def is_the_same_when_questioned(seed):
    events = EventGenerator(seed, EVERYTHING).script(40)
    quiet = World(*events, shutdown=5, checked=False).until(10**7).log
    assert Curious(*events, shutdown=5, budget=(None, 2)[seed % 2]).until(10**7).log == quiet
    return {"decisions": len(quiet)}


def test_slicing_changes_no_decision():
    assert over_seeds(is_the_same_however_sliced, 50)["decisions"] > 2000


def test_questions_change_no_decision():
    assert over_seeds(is_the_same_when_questioned, 20)["decisions"] > 1000


def test_indexing_victims_in_steps_changes_no_decision(monkeypatch):
    def is_the_same(seed):
        events = EventGenerator(seed, EVERYTHING).script(40)
        at_once = World(*events, shutdown=5, checked=False).until(10**6).log
        with monkeypatch.context() as patch:
            patch.setattr(victim_indexing, "MAX_UNINDEXED_CHANGES", 0)
            patch.setattr(victim_indexing, "NODES_AT_A_TIME", 1)
            assert World(*events, shutdown=5, budget=1, checked=False).until(10**6).log == at_once
        return Counter(type(decision).__name__ for decision in at_once)

    assert over_seeds(is_the_same, 30)["Preempt"] > 0
