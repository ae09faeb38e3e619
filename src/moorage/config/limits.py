"""Reading a queue's `limits`: what each user and each group may have."""

from collections import ChainMap

from msgspec import Struct

from moorage.config.names import ANYONE, name_error
from moorage.config.policy import Allowance
from moorage.config.section import Section
from moorage.model.errors import quoted
from moorage.model.quantity import format_quantity
from moorage.model.resources import Amounts, Limit

_KEYS = ("limit", "users", "groups", "maxresources", "maxapplications")


class Entry(Struct, frozen=True):
    """One item of `limits`, as written."""

    label: str
    names: dict[str, list[str]]
    """By kind: `users` and `groups`."""
    allowance: Allowance


def excesses(amounts: Amounts, bound: Limit) -> str:
    """Where `amounts` is over `bound`, such as `vcore 5 > 4`; empty if nowhere."""
    return ", ".join(
        f"{name} {format_quantity(amounts[name], name)} > {format_quantity(bound[name], name)}"
        for name in bound.exceeded_by(amounts)
    )


def read_entries(owner: Section, queue_own: Allowance) -> list[tuple[Section, Entry]]:
    """The items of `limits`, each checked against the queue's own max and `maxapplications`."""
    return [(section, _read_entry(section.expect(_KEYS), queue_own)) for section in owner.sections("limits")]


def _read_entry(section: Section, queue_own: Allowance) -> Entry:
    names = {kind: list(dict.fromkeys(section.texts(kind))) for kind in ("users", "groups")}
    amounts, max_jobs = section.amounts("maxresources"), section.count("maxapplications")
    if not section.is_filled("users") and not section.is_filled("groups"):
        section.report(section.line, "this limit applies to nobody; list `users` or `groups`")
    if max_jobs == 0 and not section.is_filled("maxresources"):
        section.report(section.line, "this limit limits nothing; set `maxapplications` above 0, or `maxresources`")
    if amounts and not any(amounts.values()):
        section.error("maxresources", "`maxresources` has only zeros; give one type an amount above 0")
    if over := excesses(amounts, queue_own.max):
        section.error("maxresources", f"`maxresources` is above the queue's max ({over}); lower it")
    if max_jobs and 0 < queue_own.max_jobs < max_jobs:
        section.error("maxapplications", f"`maxapplications` is above the queue's {queue_own.max_jobs}; lower it")
    return Entry(section.text("limit"), names, Allowance(amounts, max_jobs or 0))


def allowances(
    kind: str, entries: list[tuple[Section, Entry]], above: ChainMap[str, Allowance]
) -> tuple[dict[str, Allowance], ChainMap[str, Allowance]]:
    """A queue's limits on `users` or `groups` by name, and those that then bind the limits of its descendants."""
    own: dict[str, Allowance] = {}
    binding: dict[str, Allowance] = {}
    for section, entry in entries:
        allowance = entry.allowance
        for name in entry.names[kind]:
            if error := _naming_error(kind, name, own) or _nesting_error(name, allowance, above):
                section.error(kind, error)
            own[name] = allowance
            inherited = above.get(name)
            binding[name] = Allowance(allowance.max & inherited.max, allowance.max_jobs) if inherited else allowance
    return own, above.new_child(binding) if binding else above


def _naming_error(kind: str, name: str, earlier: dict[str, Allowance]) -> str | None:
    if name in earlier:
        return f"{quoted(name)} is among the `{kind}` of an earlier limit of this queue; merge the two"
    if ANYONE in earlier:
        return f"{quoted(name)} follows `*`; put `*` last among the queue's `{kind}`"
    if name != ANYONE:
        return name_error(kind, name)
    if kind == "groups" and not earlier:
        return "the group `*` needs a named group before it; to limit everybody together, set the queue's max"
    return None


def _nesting_error(name: str, allowance: Allowance, above: ChainMap[str, Allowance]) -> str | None:
    bounded_as = name if name in above else ANYONE
    bound = above.get(bounded_as)
    if bound is None:
        return None
    ancestors = f"that of {quoted(bounded_as)} on an ancestor"
    if over := excesses(allowance.max, bound.max):
        return f"the limit of {quoted(name)} is above {ancestors} ({over}); lower it"
    if bound.max_jobs and not 0 < allowance.max_jobs <= bound.max_jobs:
        return f"the limit of {quoted(name)} needs `maxapplications` of 1 to {bound.max_jobs}, which is {ancestors}"
    return None
