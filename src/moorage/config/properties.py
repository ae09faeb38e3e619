"""A queue's `properties`: their values, and what children inherit. A bad value falls back to the default."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, get_args

from moorage.config.policy import JobOrder, Properties
from moorage.config.problems import closest, suggestion
from moorage.config.section import Section
from moorage.model.errors import quoted
from moorage.model.quantity import MEMORY, UNIT, VCORE, parse_quantity
from moorage.model.text.durations import read_duration

SORT_POLICY = "application.sort.policy"
QUOTA_DELAY = "quota.preemption.delay"

_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_SECONDS)})"
_LONGEST_SECONDS = 2**63 / 1e9

Fields = dict[str, Any]


def parse_duration(text: str) -> float:
    """Seconds in Go's notation, such as `90s` or `1h30m`. Raises ValueError with a hint at the fix."""
    if text == "0":
        return 0
    if len(text) > 100 or not re.fullmatch(rf"\+?(?:{_TERM})+", text):
        raise ValueError("write a duration with its unit, such as 90s or 1h30m")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_TERM, text))
    if seconds > _LONGEST_SECONDS:
        raise ValueError("a duration may be at most 292 years")
    return seconds


def _one_of(meanings: dict[str, Fields]) -> Callable[[str], Fields]:
    def read(text: str) -> Fields:
        if text.lower() not in meanings:
            raise ValueError(suggestion(text, meanings))
        return meanings[text.lower()]

    return read


def _offset(text: str) -> Fields:
    if not re.fullmatch(r"[+-]?[0-9]{1,20}", text) or not -(2**31) <= int(text) < 2**31:
        raise ValueError("write a whole number that fits in 32 bits")
    return {"priority_offset": int(text)}


def _preemption_delay(text: str) -> Fields:
    if not (seconds := parse_duration(text)):
        raise ValueError("write a duration above zero, such as 1s")
    return {"preemption_delay": seconds}


def _time_limit(field: str) -> Callable[[str], Fields]:
    """`0` lifts a limit that the queue would inherit."""

    def read(text: str) -> Fields:
        if (seconds := 0 if text == "0" else read_duration(text)) is None or seconds > _LONGEST_SECONDS:
            raise ValueError("write a duration with its unit, such as 30m, 2d or 12:00:00")
        return {field: seconds or None, "limits_tasks": True}

    return read


def _per_gpu(field: str, resource: str) -> Callable[[str], Fields]:
    def read(text: str) -> Fields:
        if 0 < (amount := parse_quantity(text, resource)) < 2**20 * UNIT and resource == MEMORY:
            raise ValueError("give a unit, as in 32Gi")
        return {field: amount, "limits_tasks": True}

    return read


_READERS: dict[str, Callable[[str], Fields]] = {
    SORT_POLICY: _one_of({order: {"job_order": order} for order in get_args(JobOrder)} | {"stateaware": {}}),
    "application.sort.priority": _one_of({"enabled": {}, "disabled": {"by_priority": False}}),
    "priority.policy": _one_of({"default": {}, "fence": {"priority_fence": True}}),
    "priority.offset": _offset,
    "preemption.policy": _one_of(
        {"default": {}, "fence": {"preemption_fence": True}, "disabled": {"preemption_disabled": True}}
    ),
    "timelimit.default": _time_limit("default_time_limit"),
    "timelimit.max": _time_limit("max_time_limit"),
    "gpu.default.cpus": _per_gpu("cpus_per_gpu", VCORE),
    "gpu.default.memory": _per_gpu("memory_per_gpu", MEMORY),
    "preemption.delay": _preemption_delay,
    "preemption.priority": _one_of({"enabled": {"priority_preemption": True}, "disabled": {}}),
    QUOTA_DELAY: lambda text: {"quota_preemption_delay": parse_duration(text) or None},
}
_NOT_INHERITED = {"priority.policy": "default", "priority.offset": "0", "preemption.policy": "default"}
_IGNORED = ("application.unschedasks.backoff", "application.unschedasks.backoff.delay")


def inherit(parent: Properties, own: Mapping[str, str]) -> Properties:
    """The properties of a child of `parent` that sets `own`."""
    if not own and parent.written.keys().isdisjoint(_NOT_INHERITED):
        return parent
    written = {key: _NOT_INHERITED.get(key, text) for key, text in parent.written.items()}
    if parent.preemption_disabled:
        written["preemption.policy"] = "disabled"
    written.update(own)
    fields: Fields = {}
    for key in _READERS.keys() & written.keys():
        with suppress(ValueError):
            fields |= _READERS[key](written[key])
    return Properties(written, **fields)


def read_properties(owner: Section, quota_preemption: bool) -> dict[str, str]:
    """The `properties` of a queue or template, with a warning for each that does nothing."""
    if "properties" not in owner:
        return {}
    own = {}
    for spelling, text, line in owner.section("properties").entries():
        key = spelling.lower() if spelling.lower() in _READERS else spelling
        own[key] = text
        if warning := _warning_for(key, spelling, text, quota_preemption):
            owner.report(line, warning, "warning")
    return own


def _warning_for(key: str, spelling: str, text: str, quota_preemption: bool) -> str | None:
    if key in _IGNORED:
        return f"`{key}` has no effect; tasks that fit nowhere are set aside until room appears, so remove it"
    if key not in _READERS:
        meant = closest(key, tuple(_READERS))
        return f"unknown property {quoted(key)} has no effect" + (f"; did you mean `{meant}`?" if meant else "")
    try:
        _READERS[key](text)
    except ValueError as error:
        return f"`{key}` cannot be {quoted(text)}, so its default applies; {error}"
    if key == QUOTA_DELAY and not quota_preemption and parse_duration(text):
        return f"`{key}` has no effect until the partition sets `preemption.quotapreemptionenabled: true`"
    if key != spelling or (key == SORT_POLICY and text != text.lower()):
        return f"`{spelling}: {text}` is read in any letter case; in YuniKorn it would have no effect"
    if key == SORT_POLICY and text == "stateaware":
        return "`stateaware` is retired and means `fifo`"
    return None
