"""Formats the reasons for a wait or an eviction as sentences."""

from collections.abc import Callable

from moorage.model import reasons
from moorage.model.decisions import Preempt
from moorage.model.quantity import UNIT, VCORE, round_quantity
from moorage.model.text.durations import describe_duration
from moorage.model.text.wording import abbreviate, counted, describe_amount, plural
from moorage.model.topology import is_gpu

Clock = Callable[[float], str]
"""Formats an engine timestamp."""

MAX_WAITS_SHOWN = 5
MAX_NODES_NAMED = 3
MAX_JOBS_NAMED = 10


def describe(cause: reasons.Cause, clock: Clock | None = None) -> str:
    match cause:
        case reasons.OverQuota():
            allowed = f"{_owner(cause)} may use {describe_amount(cause.limit, cause.resource)}"
            asked, used = (round_quantity(amount, cause.resource) for amount in (cause.asked, cause.used))
            if cause.asked > cause.limit:
                return f"It can never start under this quota: {allowed}, and it asks for {asked}."
            return f"Its quota is used up: {allowed}, of which {used} is taken, and it asks for {asked}."
        case reasons.TooManyJobs():
            allowed = f"{_owner(cause)} may run {counted(cause.limit, 'job')} at once"
            return f"Too many jobs: {allowed}, and has {cause.running}."
        case reasons.NoRoom():
            opening = "It can never start on the present nodes" if cause.never and cause.nodes else "No node has room"
            return f"{opening}: {_describe_no_room(cause)}."
        case reasons.GangIncomplete():
            opening = "Its gang can never start on the present nodes" if cause.never else "Its gang starts only whole"
            where = f" within one {cause.same}" if cause.same else ""
            fitting = f"{cause.fitting} of its {counted(cause.members, 'member')} would fit{where} now"
            return f"{opening}: {fitting}. For the next, {_describe_no_room(cause.blocker)}."
        case reasons.QuotaReserved():
            whose = f"user {cause.user} in " if cause.user else f"group {cause.group} in " if cause.group else ""
            when = f", which should start at {clock(cause.start)}" if clock and cause.start is not None else ""
            return f"What is left of the quota of {whose}queue {cause.queue} is reserved for job {cause.holder}{when}."
        case reasons.Reserved():
            when = f", which should start at {clock(cause.start)}" if clock and cause.start is not None else ""
            return f"There is room on {_nodes(cause.nodes)}, but it is reserved for job {cause.holder}{when}."
        case reasons.AwaitingVictims():
            leaving = counted(cause.leaving, "evicted task")
            return f"Room is promised to it on {_nodes(cause.nodes)}; it waits for {leaving} to stop."
        case reasons.AwaitingGang():
            return "It starts only while the rest of its gang runs."
        case reasons.Held():
            return "It is on hold until it is released."
        case reasons.AwaitingJobs():
            return _describe_dependencies(cause)
        case reasons.Throttled():
            return f"Its job may run at most {counted(cause.limit, 'task')} at once."
        case reasons.Drained():
            return _describe_drains(cause, clock)
        case reasons.AwaitingTurn():
            return "Nothing is in its way; it is about to start."


def describe_wait(wait: reasons.Wait, clock: Clock | None = None) -> str:
    sentences = [describe(wait.cause, clock)]
    if wait.reserved_nodes:
        sentences.append(f"It has a reservation on {_nodes(wait.reserved_nodes)}.")
    if wait.no_preemption:
        sentences.append(_no_preemption(wait.no_preemption, clock))
    if clock and wait.expected_start is not None:
        sentences.append(f"By the time limits, it should start by {clock(wait.expected_start)}.")
    return " ".join(sentences)


def describe_eviction(eviction: Preempt) -> str:
    short = f" ({', '.join(eviction.short)})" if eviction.short else ""
    why = {
        "guarantee": f"for job {eviction.for_job}, to restore the guarantee of queue {eviction.queue}{short}",
        "priority": f"for job {eviction.for_job}, which has a higher priority{short}",
        "required-node": f"for job {eviction.for_job}, which can run only on that node{short}",
        "quota": f"because queue {eviction.queue} was over its maximum{short}",
        "broken-gang": "because its gang had lost a member for too long",
    }
    return f"Task {eviction.task} was evicted from {eviction.node} {why[eviction.cause]}."


def narrate(explanation: reasons.Explanation, clock: Clock = str) -> list[str]:
    """A job's state, waits and evictions, with one paragraph in each string."""
    job, place = explanation.job, explanation.place_in_line
    queue = f" in queue {explanation.queue}" if explanation.queue else ""
    if explanation.running or explanation.waiting:
        lines = [
            f"Job {job}{queue} has {counted(explanation.running, 'task')} running and {explanation.waiting} waiting."
        ]
    elif explanation.state in ("rejected", "failed"):
        lines = [f"Job {job}{queue} {'was rejected' if explanation.state == 'rejected' else 'has failed'}."]
    else:
        lines = [f"Job {job}{queue} {'has no tasks yet' if explanation.state == 'new' else 'has ended'}."]
    if place:
        lines[0] += f" It is number {place} of {explanation.jobs_in_line} in line there."
    for wait in explanation.waits[:MAX_WAITS_SHOWN]:
        count = len(wait.tasks) + sum(wait.holds.values())
        waited = describe_duration(explanation.at - wait.since)
        lines.append(f"{counted(count, 'task')} waiting for {waited}. {describe_wait(wait, clock)}")
    if len(explanation.waits) > MAX_WAITS_SHOWN:
        lines.append("Tasks of other kinds wait behind these.")
    lines += [f"{clock(eviction.at)}: {describe_eviction(eviction)}" for eviction in explanation.evictions]
    return [*lines, explanation.message] if explanation.message else lines


def _describe_dependencies(cause: reasons.AwaitingJobs) -> str:
    clauses = []
    for condition, verb in ("success", "complete"), ("any", "end"), ("failure", "fail"):
        if jobs := [each.job for each in cause.dependencies if each.on == condition]:
            clauses.append(f"{plural('job', len(jobs))} {abbreviate(jobs, MAX_JOBS_NAMED)}, which must {verb} first")
    return f"It follows {', and '.join(clauses)}."


def _describe_drains(cause: reasons.Drained, clock: Clock | None) -> str:
    parts = [
        (f"{part.device} of " if part.device else "") + part.node + (f" ({part.reason})" if part.reason else "")
        for part in cause.parts
    ]
    if cause.start is not None:
        when = f" at {clock(cause.start)}" if clock else ""
        return f"By its time limit it would still be running when the drain of {_nodes(tuple(parts))} begins{when}."
    drained = f"No task starts on {_nodes(tuple(parts))}, which {'is' if len(parts) == 1 else 'are'} drained."
    if cause.blocker:
        return f"{drained} {describe(cause.blocker, clock)}"
    return f"{drained} Too few of the other devices are free." if all(part.device for part in cause.parts) else drained


def _describe_no_room(cause: reasons.NoRoom) -> str:
    if not cause.nodes:
        return "there are no nodes"
    parts = []
    if split := cause.misalignment:
        most = round_quantity(split.most_together, split.resource)
        there = f"a node has {describe_amount(split.free, split.resource)}"
        there = there if cause.never else _are_free(split.free, split.resource)
        parts.append(f"{there}, but only {most} on one {split.within}")
    parts += [(_never_enough if cause.never else _not_enough_now)(short, cause) for short in cause.shortages]
    parts += [f"{counted(count, 'node')} ruled out by {why}" for why, count in cause.ruled_out.items()]
    return "; ".join(parts) or "no node suits it"


def _never_enough(short: reasons.Shortage, cause: reasons.NoRoom) -> str:
    asked, most = (
        describe_amount(short.asked, short.resource),
        round_quantity(short.most_on_one_node, short.resource),
    )
    if short.most_on_one_node >= short.asked:
        return f"{short.nodes} of {cause.nodes} nodes {'has' if short.nodes == 1 else 'have'} less than {asked}"
    node = "the node" if cause.nodes == 1 else f"the largest node{' that it may use' if cause.ruled_out else ''}"
    return f"it needs {asked}, and {node} has {most if short.most_on_one_node else 'none'}"


def _not_enough_now(short: reasons.Shortage, cause: reasons.NoRoom) -> str:
    asked, most = (
        describe_amount(short.asked, short.resource),
        round_quantity(short.most_on_one_node, short.resource),
    )
    if short.most_on_one_node >= short.asked:
        return f"on {short.nodes} of {cause.nodes} nodes, less than {asked} is free"
    if short.free > short.most_on_one_node:
        return f"it needs {asked} ({_are_free(short.free, short.resource)}, but at most {most} on one node)"
    return f"it needs {asked}, and {_are_free(short.free, short.resource)}"


def _are_free(amount: int, resource: str) -> str:
    several = (resource == VCORE or is_gpu(resource)) and amount != UNIT
    return f"{describe_amount(amount, resource)} {'are' if several else 'is'} free"


def _no_preemption(reason: reasons.NoPreemption, clock: Clock | None) -> str:
    if reason.why == "delay":
        when = f"from {clock(reason.until)}" if clock and reason.until is not None else "once it has waited longer"
        return f"It only waits out its queue's preemption.delay, and may preempt {when}."
    why = {
        "disabled": "it is switched off",
        "declined": "the task may not preempt",
        "no-guarantee": "its queue has no guarantee of what it asks for",
        "guarantee-used": f"it asks for more than is left of the guarantee of queue {reason.queue}",
        "not-guaranteed": f"the guarantee of queue {reason.queue} does not cover what is short",
        "limit": "evicting others would not lift that limit",
        "protected": f"the tasks that would make room are protected by the guarantee of queue {reason.queue}",
        "reserved": "its priority lets it evict, but not take room that is reserved",
        "no-victims": "no tasks that it may evict would make enough room",
    }
    return f"Preemption does not help: {why[reason.why]}."


def _owner(cause: reasons.OverQuota | reasons.TooManyJobs) -> str:
    if cause.user:
        return f"user {cause.user} in queue {cause.queue}"
    return f"group {cause.group} in queue {cause.queue}" if cause.group else f"queue {cause.queue}"


def _nodes(names: tuple[str, ...]) -> str:
    return abbreviate(names, MAX_NODES_NAMED, "other node")
