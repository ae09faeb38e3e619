"""Each limit holds, and no cap on a cache or a search lets the accounting go wrong."""

from importlib import import_module

import pytest

from moorage.engine.explain.explain import MAX_WAITS_EXPLAINED
from moorage.engine.partition.new_tasks import MAX_TYPES_ASKED
from moorage.engine.partition.transitions import EVICTIONS_KEPT, STATES_KEPT
from moorage.engine.preview import MAX_DRY_RUN_TASKS, try_job
from moorage.engine.state import shapes
from moorage.engine.vectors import MAX_TYPES
from moorage.model.codec import event_from
from moorage.model.decisions import Reject, RejectNode
from moorage.model.errors import MoorageError
from moorage.model.events import MAX_ALTERNATIVES, SetNode, TaskGroup
from moorage.model.resources import Resources
from moorage.model.text import sentences
from tests.engine import faults
from tests.engine.support.builders import config, gang, job, nodes, queue, tasks
from tests.engine.support.generators import EVERYTHING, EventGenerator, over_seeds
from tests.engine.support.harness import World

CACHES = (
    "backfill.earliest_start.MAX_POOL_SCANNED",
    "bitmaps.group_order.MAX_UNINDEXED_GROUPS",
    "bitmaps.order_index.BLOCK_BUCKETS",
    "bitmaps.order_index.MAX_ASCENDING_KEYS",
    "bitmaps.order_index.MIN_BUCKET_KEYS",
    "bitmaps.slots._MAX_LOOSE",
    "bitmaps.slots._NEAR",
    "bitmaps.vector_index.MAX_LATEST_AMOUNTS",
    "bitmaps.vector_index.SEGMENT_SLOTS",
    "constraints.inter_task.MAX_CHANGES_KEPT",
    "loop.candidates.MAX_OPEN_NODES",
    "loop.failures.MIN_CANDIDATES_GENERALISED",
    "loop.round.MIN_FAILURES_IN_A_ROW",
    "pending.class_index.MAX_TESTED",
    "pending.class_order.MAX_PLACED_BY_A_QUERY",
    "pending.class_index.MAX_LAZY_SLOTS",
    "pending.class_index._SLOTS_BETWEEN_INDEXES",
    "pending.class_index.MIN_RECYCLED",
    "pending.leaf_order.MAX_UNPLACED_SLOT",
    "pending.leaf_order.MAX_UNPLACED_USERS",
    "pending.node_pools.MAX_EMPTY_POOLS",
    "pending.node_pools.MAX_INDEXED_VALUES",
    "constraints.inter_task.MAX_LAYOUTS",
    "engine.MAX_UNSCHEDULED",
    "state.node_set.MAX_NODES_AVOIDED",
    "state.node_set.MAX_ROOMS_KEPT",
    "placement.node_order.MAX_LISTED_NODES",
    "placement.node_order.MAX_REMEMBERED_SHAPES",
    "state.node.MAX_RANKS",
    "state.node_cache.MAX_CACHED",
    "placement.fragmentation.scores.MAX_CACHED_SCORES",
    "victims.node_prices.MAX_REMEMBERED",
    "vectors.MAX_BOUNDS_KEPT",
    "loop.candidates.MAX_NODES_ASKED",
)
"""They only save time or memory."""
SHORTCUTS = (
    "backfill.earliest_start.MAX_NODES_COMPARED",
    "backfill.node_reservations.MAX_HOLDERS",
    "backfill.reservations.MAX_CONSIDERED",
    "loop.deferred_nodes.MAX_REVIEWED",
    "loop.retry_limit.MAX_RETRIES",
    "loop.round.MAX_DEFERRED_TRIED",
    "state.job_orders.MAX_REMEMBERED_USERS",
    "placement.node_order.MAX_TIES",
    "placement.fragmentation.scores.MAX_COUNTED_GPUS",
    "placement.fragmentation.scores.MAX_FILTERED",
    "placement.fragmentation.scores.MAX_KIND_FILTERS",
    "placement.fragmentation.scores.MAX_TYPES",
    "placement.fragmentation.prices.MAX_SIZES",
    "state.shapes.MAX_IDLE",
    "state.shapes.MAX_NUMBERED",
)
"""They may change which task or node comes first, but never whether work can run."""


def cut_to_one(monkeypatch, caps):
    for module, _, name in (cap.rpartition(".") for cap in caps):
        monkeypatch.setattr(import_module(f"moorage.engine.{module}"), name, 1)


def test_full_caches_change_no_decision(monkeypatch):
    def is_the_same_with_full_caches(seed):
        events = EventGenerator(seed, EVERYTHING).script(40)
        roomy = World(*events, shutdown=5, checked=False).until(10**7).log
        with monkeypatch.context() as patches:
            cut_to_one(patches, CACHES)
            assert World(*events, shutdown=5, checked=False).until(10**7).log == roomy
        return {"decisions": len(roomy)}

    assert over_seeds(is_the_same_with_full_caches, 30)["decisions"] > 1000


@pytest.mark.parametrize("seed", range(4))
def test_all_feasible_work_runs_with_every_cap_reached(monkeypatch, seed):
    cut_to_one(monkeypatch, CACHES + SHORTCUTS)
    assert faults.run_episode(seed, check_every=20) > faults.EPISODE


def types(count):
    return Resources.parse({f"example.com/type{number}": 1 for number in range(count)})


def test_requests_may_add_only_some_of_the_resource_types_that_nodes_may():
    world = World(config(), job("most", TaskGroup(types(MAX_TYPES_ASKED - 2))))
    world.apply(job("more", TaskGroup(types(MAX_TYPES_ASKED + 1))))
    assert [reject.job for reject in world.decided(Reject)] == ["more"]
    world.apply(SetNode(at=0, id="most", capacity=types(MAX_TYPES - 2)), job("known", TaskGroup(types(MAX_TYPES - 2))))
    world.apply(SetNode(at=0, id="more", capacity=types(MAX_TYPES + 1)))
    assert [reject.node for reject in world.decided(RejectNode)] == ["more"]
    assert world.running() == {"most": 1}
    assert world.engine.job("known")


def test_a_task_has_a_limited_number_of_alternatives():
    def with_claims(count):
        return event_from({"at": 0, "type": "job", "id": "j", "tasks": [{"resources": {}, "claims": [{}] * count}]})

    assert len(with_claims(MAX_ALTERNATIVES).tasks[0].claims) == MAX_ALTERNATIVES
    with pytest.raises(ValueError, match=f"<= {MAX_ALTERNATIVES}"):
        with_claims(MAX_ALTERNATIVES + 1)


def test_the_search_for_a_way_to_pack_a_gang_gives_up():
    """Each node takes one member, so there is no way. Trying every one would take longer than a lifetime."""
    members = [tasks(cpu=100 + size) for size in range(31)]
    world = World(config(), nodes(*[199] * 30), gang("g", *members), job("behind"))
    assert world.running() == {"behind": 1}


def test_a_dry_run_has_a_limited_number_of_tasks():
    with pytest.raises(MoorageError, match="from 1 to 100,000 tasks"):
        try_job(World(config()).engine, job("j", count=MAX_DRY_RUN_TASKS + 1), now=0, until=10)


@pytest.mark.parametrize(("ahead", "start"), [(20, 210), (40, None)])
def test_a_start_is_expected_only_within_so_many_decisions(ahead, start, monkeypatch):
    monkeypatch.setattr("moorage.engine.playback.MAX_DECISIONS_EXPLAINED", 100)
    world = World(config(), nodes(1), job("first", count=1 + ahead, time_limit=10), job("j", time_limit=10))
    assert world.wait("j").expected_start == start


def test_an_explanation_covers_only_so_many_kinds_of_task():
    world = World(config(), job("j", *(tasks(cpu=1 + size) for size in range(MAX_WAITS_EXPLAINED + 1))))
    explanation = world.engine.explain("j")
    assert (len(explanation.waits), explanation.waiting) == (MAX_WAITS_EXPLAINED, MAX_WAITS_EXPLAINED + 1)
    assert sentences.narrate(explanation)[1 + sentences.MAX_WAITS_SHOWN :] == [
        "Tasks of other kinds wait behind these."
    ]


def test_a_job_keeps_its_first_and_latest_states():
    world = World(config(), nodes(1), [job("j", at=10 * round, duration=1) for round in range(STATES_KEPT)])
    log = world.engine.job("j").log
    assert (len(log), log[0], log[-1]) == (STATES_KEPT, (0, "new"), (world.now, "running"))


def test_a_job_keeps_its_latest_evictions():
    size = EVICTIONS_KEPT + 1
    world = World(config(a=queue(), b=queue(guaranteed=size)), nodes(size), job("j", count=size))
    world.apply(job("owner", queue="b", count=size)).until(100)
    assert len(world.victims()) == size
    assert [eviction.task for eviction in world.engine.explain("j").evictions] == world.victims()[1:]


def test_sizes_that_nothing_has_any_more_are_forgotten():
    world = World(*nodes(4), config(), checked=False)
    for number in range(1, 3 * shapes.MAX_IDLE):
        world.apply(job("j", at=number, priority=number, cpu=f"{number % 3000 + 1}m", duration=0.5))
    partition = world.engine.partitions["default"]
    assert len(partition.shapes._known) <= shapes.MAX_IDLE + 2
    assert world.engine.check() == []
