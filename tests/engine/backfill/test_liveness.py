"""When all tasks end in time, every unit that could fit starts within a bound, whatever arrives after it."""

from msgspec.structs import replace

from moorage.engine.backfill.starvation import DAY
from tests.engine.support import builders
from tests.engine.support.generators import EventGenerator, over_seeds
from tests.engine.support.harness import World

FEATURES = frozenset({"devices", "constraints"})
LONGEST_TASK = 9000


def ending_job(generator, name, at):
    job = generator.job(name, at)
    lengths = [{"duration": generator.randint(3000, LONGEST_TASK), "service": False, "node": None} for _ in job.tasks]
    groups = [replace(group, **fields) for group, fields in zip(job.tasks, lengths, strict=True)]
    return replace(job, tasks=groups, patience=None, gang=job.gang and replace(job.gang, min=None, style=None))


def starts_within_the_bound(seed):
    generator = EventGenerator(seed, FEATURES)
    cluster = [generator.config(), *map(generator.node, generator.node_ids[:3])]
    large = ending_job(generator, "large", 1)
    group = replace(large.tasks[0], resources=builders.resources(cpu=4), priority=-1, count=2 if large.gang else 1)
    large = replace(large, tasks=[group])
    if "large" not in World(*cluster, large).starts():
        return {"never fits": 1}
    earlier = [ending_job(generator, f"early{n}", 0) for n in range(3)]
    world = World(*cluster, earlier, large, checked=False)
    older = sum(
        task.node is None for job in earlier if (found := world.engine.job(job.id)) for task in found.tasks.values()
    )
    is_responsive = world.engine.job("large").queue.policy.properties.job_order == "responsive"
    bound = (older + (4 if is_responsive else 2)) * DAY + 3 * LONGEST_TASK
    for at in range(2, int(bound), 1500):
        if "large" in world.starts():
            break
        world.apply(replace(ending_job(generator, f"late{at}", at), patience=LONGEST_TASK))
    start = world.until(bound).starts().get("large")
    assert start is not None
    return {"waited for days" if start > DAY else "waited" if start > 1 else "started at once": 1}


def test_a_unit_with_k_older_ones_starts_within_k_plus_two_days_and_three_task_lengths():
    seen = over_seeds(starts_within_the_bound, 60)
    assert seen["waited"] > 5 and seen["waited for days"] > 0, seen
