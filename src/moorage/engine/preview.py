"""Dry runs and previews of a configuration. Everything here changes the engine, so give it a copy."""

from collections.abc import Iterable, Mapping
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from moorage.engine.engine import Engine
from moorage.engine.playback import MAX_DECISIONS, Playback, with_expected_starts
from moorage.engine.playback import may_have_expected_start as may_have_expected_start
from moorage.model.decisions import Decision, Place, Preempt, Reject, RejectConfig
from moorage.model.errors import MoorageError, quoted
from moorage.model.events import Configure, Submit
from moorage.model.reasons import Explanation, QuotaReserved, Reserved
from moorage.model.views import ConfigPreview, DryRun, Start

MAX_ENTRIES = 1000
MAX_DRY_RUN_TASKS = 100_000

TaskKey = tuple[str, str]


class Future(Struct):
    """The first start and the first eviction of each task."""

    until: float
    configured: set[str]
    starts: dict[TaskKey, Place] = {}
    evictions: dict[TaskKey, Preempt] = {}
    queues: dict[str, str] = {}


def future_of(engine: Engine, now: float, until: float, yaml: str | None = None) -> Future:
    """What happens if `yaml` is loaded now, or if nothing is. Raises MoorageError if it is refused."""
    for decision in engine.apply(Configure(at=now, yaml=yaml)) if yaml is not None else ():
        if isinstance(decision, RejectConfig):
            raise MoorageError(f"the configuration would be refused:\n{decision.reason}")
    queues = (queue for partition in engine.partitions.values() for queue in partition.tree.by_path.values())
    future = Future(until, {queue.path for queue in queues if queue.managed and not queue.draining})
    playback = Playback(engine, now, until)
    for decisions in playback.instants(MAX_DECISIONS):
        for decision in decisions:
            if type(decision) is Place:
                future.starts.setdefault((decision.job, decision.task), decision)
                if decision.job not in future.queues and (job := engine.job(decision.job)):
                    future.queues[job.id] = job.queue.path
            elif type(decision) is Preempt:
                future.evictions.setdefault((decision.job, decision.task), decision)
    future.until = playback.until
    return future


def difference(now: float, old: Future, new: Future) -> ConfigPreview:
    until = min(old.until, new.until)
    evictions = [victim for key, victim in new.evictions.items() if _is_sooner(victim, old.evictions.get(key), until)]

    def sooner_in(one: Future, other: Future) -> list[Start]:
        """A victim's second start counts only if it is a victim in both futures."""
        places = (
            place
            for key, place in one.starts.items()
            if _is_sooner(place, other.starts.get(key), until)
            and (key not in one.evictions or key in other.evictions or place.at < one.evictions[key].at)
        )
        return _grouped(places, one.queues)

    starts, delays = sooner_in(new, old), sooner_in(old, new)
    return ConfigPreview(
        now,
        until,
        starts[:MAX_ENTRIES],
        delays[:MAX_ENTRIES],
        evictions[:MAX_ENTRIES],
        added_queues=sorted(new.configured - old.configured),
        removed_queues=sorted(old.configured - new.configured),
        omitted=sum(max(0, len(entries) - MAX_ENTRIES) for entries in (starts, delays, evictions)),
    )


def _is_sooner(decision: Decision, other: Decision | None, until: float) -> bool:
    return decision.at <= until and (other is None or decision.at < other.at)


def _grouped(places: Iterable[Place], queues: Mapping[str, str]) -> list[Start]:
    together: dict[tuple[float, str], list[Place]] = {}
    for place in places:
        together.setdefault((place.at, place.job), []).append(place)
    return [
        Start(
            at,
            job,
            queues[job],
            tasks=len(group),
            nodes=tuple(dict.fromkeys(map(attrgetter("node"), group))),
            devices=group[0].devices if len(group) == 1 else (),
        )
        for (at, job), group in together.items()
    ]


def explain_at(engine: Engine, job_id: str, now: float, look_ahead: bool) -> Explanation | None:
    """Explain a job as of a time after the engine's last event. Only `look_ahead` changes the engine."""
    if (explanation := engine.explain(job_id, look_ahead=False)) is None:
        return None
    waits = (
        replace(wait, cause=replace(cause, start=None))
        if isinstance(cause := wait.cause, Reserved | QuotaReserved) and (cause.start or 0) <= now
        else wait
        for wait in explanation.waits
    )
    explanation = replace(explanation, at=now, waits=tuple(waits))
    if look_ahead and may_have_expected_start(engine, explanation):
        return with_expected_starts(engine, explanation)
    return explanation


def try_job(engine: Engine, submit: Submit, now: float, until: float) -> DryRun:
    """Submit the job and play on until its first tasks start."""
    if engine.job(submit.id):
        raise MoorageError(f"there is a job {quoted(submit.id)} already; try another id")
    if not 0 < sum(group.count for group in submit.tasks) <= MAX_DRY_RUN_TASKS:
        raise MoorageError(f"a dry run needs from 1 to {MAX_DRY_RUN_TASKS:,} tasks")
    if any(group.node for group in submit.tasks):
        raise MoorageError("a dry run is for tasks that have yet to start; leave out `node`")
    for decision in engine.apply(replace(submit, at=now)):
        if isinstance(decision, Reject):
            return DryRun(now, now, None, Explanation(submit.id, now, "rejected", message=decision.reason))
    job = engine.job(submit.id)
    assert job
    playback, explanation, evictions = Playback(engine, now, until), None, []
    for decisions in playback.instants(MAX_DECISIONS):
        evictions += [victim for victim in decisions if type(victim) is Preempt and victim.for_job == job.id]
        if places := [place for place in decisions if type(place) is Place and place.job == job.id]:
            start = _grouped(places, {job.id: job.queue.path})[0]
            return DryRun(now, start.at, start, explanation, evictions[:MAX_ENTRIES])
        explanation = explanation or engine.explain(job.id, look_ahead=False)
    return DryRun(now, playback.until, None, explanation)
