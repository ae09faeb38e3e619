"""What a column's heading means, in a table of jobs or of nodes."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Struct

from moorage.simulator.input.column_options import key
from moorage.simulator.input.traces import cells


class Column(Struct, frozen=True):
    field: str
    read: Callable[..., Any]
    """From a cell's text, and whether commas may be decimal marks, to its value."""
    rank: int = 0
    """Of several columns for one field, the lowest rank is tried first."""
    per: str = ""
    """The field by which the value is multiplied, as `nodes` for `gpus_per_node`."""


class Vocabulary(Struct, frozen=True):
    column: Callable[[str], Column | None]
    """From a heading's `key`."""
    names: str
    """The fields, as an error message lists them."""


RESOURCES = ("gpus", "cpus", "memory")
_SECONDS_IN = {"ms": 1e-3, "s": 1, "sec": 1, "secs": 1, "seconds": 1, "min": 60, "mins": 60, "minutes": 60}
_SECONDS_IN |= {"h": 3600, "hrs": 3600, "hours": 3600, "days": 86_400, "us": 1e-6}
_BYTES_IN = {"bytes": 1} | {f"{prefix}{b}": 1024 << 10 * n for n, prefix in enumerate("kmgt") for b in ("b", "ib", "i")}

# A heading for an amount is a noun with any of these around it: `num_gpus`, `ReqCPUS`, `gpu_capacity_num`.
_QUALIFIERS = "(?:n|num|number|of|count|req|requests?|requested|alloc|allocated|capacity){0,3}"
_NOUNS = {
    "gpus": "gpus?|nvidiacomgpu|chips",
    "cpus": "v?cpus?|(?:v|cpu)?cores?|processors",
    "memory": "memory|mem|ram",
    "nodes": "nodes|node(?=.)",
    "workers": "(?:worker|replica|instance)s|(?:worker|replica|instance|inst)(?=.)",
}
_MULTIPLIERS = {"gpus": ("nodes",), "cpus": ("nodes", "gpus"), "memory": ("nodes", "gpus", "cpus")}
_UNIT = "|".join(["milli", *_BYTES_IN])
_AMOUNT = re.compile(
    f"{_QUALIFIERS}(?:{'|'.join(f'(?P<{field}>{noun})' for field, noun in _NOUNS.items())}){_QUALIFIERS}"
    f"(?P<unit>{_UNIT})?(?:per(?P<per>node|cpu|gpu|worker|replica))?(?P<last_unit>{_UNIT})?"
)

_RESEMBLANCES = {
    "gpus": r".*gpu.*|(n|num|req|alloc)?(accelerator|gres|tres|chip|tpu|npu|card)s?",
    "cpus": r".*cpu.*|(n|num|req|alloc|v)?(core|proc|processor|thread)s?",
    "memory": r".*memory.*|(req|alloc|max|min|v)?(mem|ram)",
    "submit": r"submi.*|arriv.*|creat.*|enqueue.*",
    "duration": r"duration|runtime|run|elapsed",
}
_NOT_A_REQUEST = re.compile(
    r".*(time|hours?|seconds?|days?)|hrs|secs?|util.*|usage|used|load|eff.*|percent|pct|freq.*|mhz|ghz|temp.*|power|"
    r"cost|arch.*|vendor|driver|family|product|spec|.*type|.*model"
)
_NOT_A_NUMBER = re.compile("name|id|ids|uuid|line|by|user|host|dir|submitter|creator")


def _words(heading: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading[:200]).lower())


def resembled_field(heading: str) -> str | None:
    """The field that a heading with no known meaning seems to be about."""
    words = _words(heading)
    if any(map(_NOT_A_NUMBER.fullmatch, words)):
        return None
    fields = (field for word in words for field, form in _RESEMBLANCES.items() if re.fullmatch(form, word))
    field = next(fields, None)
    return None if field in RESOURCES and any(map(_NOT_A_REQUEST.fullmatch, words)) else field


def unit_of(heading: str) -> str:
    """The unit with which a heading ends, if any."""
    last = "".join(_words(heading)[-1:])
    return last if last in _SECONDS_IN or last in _BYTES_IN or last == "milli" else ""


def _amount(heading: str) -> Column | None:
    match = _AMOUNT.fullmatch(heading[:100])
    if not match:
        return None
    field, unit = next(field for field in _NOUNS if match[field]), match["unit"] or match["last_unit"]
    per = f"{match['per']}s" if match["per"] in ("node", "cpu", "gpu") else ""
    read: Callable[..., int]
    if field == "memory" and unit != "milli":
        read = partial(cells.size, bare_unit=_BYTES_IN.get(unit))
    elif (field, unit) == ("cpus", "milli") or not (unit or field in RESOURCES):
        read = cells.whole
    elif not unit:
        read = cells.cores if field == "cpus" else cells.thousandths
    else:
        return None
    if per and per not in _MULTIPLIERS.get(field, ()):
        return None
    return Column(field, read, 100 + len(heading), per)


def _named(field: str, read: Callable[..., Any], headings: str) -> dict[str, Column]:
    return {key(heading): Column(field, read, rank) for rank, heading in enumerate(headings.split())}


def _timed(field: str, read: Callable[..., Any], headings: str) -> dict[str, Column]:
    """Each heading may end in a unit of time."""
    return {
        name + unit: Column(field, partial(read, bare_unit=seconds), column.rank)
        for name, column in _named(field, read, headings).items()
        for unit, seconds in ({"": 1} | _SECONDS_IN).items()
    }


_JOB_COLUMNS = {
    **_named("id", cells.text, "id job_id job job_number name job_name"),
    **_timed("submit", cells.instant, "submit submit_time submitted arrival arrival_time creation_time timestamp at"),
    **_timed("duration", cells.duration, "duration run_time elapsed"),
    **{
        unit: Column("duration", partial(cells.duration, bare_unit=_SECONDS_IN[unit]), 99)
        for unit in ("hours", "minutes", "seconds")
    },
    **_timed("start", cells.instant, "start start_time scheduled_time"),
    **_timed("end", cells.instant, "end end_time deletion_time"),
    **_timed("wait", cells.duration, "wait wait_time"),
    **_timed("time_limit", cells.time_limit, "time_limit limit walltime wallclock_req"),
    **_named("queue", cells.text, "queue tenant team account project vc cluster partition organization"),
    **_named("user", cells.text, "user user_name owner"),
    **_named("group", cells.text, "group"),
    **_named("memory", partial(cells.size, bare_unit=cells.MIB), "mem_req"),
    **_named("gpu_milli", cells.whole, "gpu_milli"),
    **_named("gpu_models", cells.alternatives, "gpu_model gpu_spec"),
    **_named("copies", cells.whole, "count tasks"),
    **_named("gang_size", cells.whole, "gang_size"),
    **_named("priority", cells.priority, "priority"),
}
_NODE_COLUMNS = {
    **_named("name", cells.text, "name node id sn node_name node_id hostname host vc"),
    **_named("count", cells.whole, "count nodes node_num"),
    **_named("model", cells.text, "model gpu_model gpu_type"),
    **_named("guaranteed_to", cells.text, "guaranteed_to"),
}


def _node_column(heading: str) -> Column | None:
    column = _amount(heading)
    if column and column.field in RESOURCES and column.per in ("", "nodes"):
        return column
    return _NODE_COLUMNS.get(heading)


JOBS = Vocabulary(
    lambda heading: _JOB_COLUMNS.get(heading) or _amount(heading),
    "id, submit, duration, start, end, wait, time_limit, queue, user, group, cpus, memory, gpus, gpu_model, nodes, "
    "count, gang_size, priority",
)
NODES = Vocabulary(_node_column, "name, count, cpus, memory, gpus, model, guaranteed_to")
