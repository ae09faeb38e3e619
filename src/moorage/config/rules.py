"""Reading `placementrules`, and checking them against the declared queues."""

from collections.abc import Collection, Mapping
from typing import get_args

from moorage.config.filters import Filter, Names, searcher
from moorage.config.names import ROOT, name_error, path_error
from moorage.config.placement import RECOVERY_QUEUE, is_absolute, is_reserved, nearest_existing
from moorage.config.policy import QueuePolicy, Rule, RuleName
from moorage.config.section import Section
from moorage.model.errors import quoted

MAX_RULES = 1000
_RULE_KEYS = ("name", "create", "value", "parent", "filter")
_FILTER_KEYS = ("type", "users", "groups")
_REGEX_CHARACTERS = frozenset("^$*+?()[{}|")


def read_rules(partition: Section) -> list[tuple[Section, Rule]]:
    """The rules that could be read, each with its place in the file."""
    sections = partition.sections("placementrules")
    if len(sections) > MAX_RULES:
        partition.error("placementrules", f"a partition may have at most {MAX_RULES:,} placement rules")
        return []
    return [(section, rule) for section in sections if (rule := _read_rule(section))]


def _read_rule(section: Section) -> Rule | None:
    section.expect(_RULE_KEYS)
    name: RuleName | None = section.choice("name", get_args(RuleName))
    value, create = section.text("value").lower(), section.flag("create")
    parent = _read_rule(section.section("parent")) if "parent" in section else None
    rule_filter = _read_filter(section.section("filter").expect(_FILTER_KEYS))
    if not section.is_filled("name"):
        section.error("name", "a placement rule needs a `name`: provided, user, tag or fixed")
    if name is None or (parent is None and "parent" in section):
        return None
    if name in ("provided", "user") and value:
        section.warn("value", f"`value` has no effect on a `{name}` rule; remove it")
        value = ""
    rule = Rule(name, value, create, parent, rule_filter)
    if error := _value_error(rule):
        section.error("value", error)
        return None
    return rule


def _value_error(rule: Rule) -> str | None:
    if rule.name == "tag" and not rule.value:
        return "a `tag` rule needs a `value`: the tag that names the queue, such as `namespace`"
    if rule.name != "fixed":
        return None
    if not rule.value:
        return "a `fixed` rule needs a `value`: its queue"
    if rule.parent and is_absolute(rule.value):
        return f"{quoted(rule.value)} is a full path, so the rule can have no `parent`; drop one of them"
    return path_error(rule.value)


def _read_filter(section: Section) -> Filter | None:
    allow = section.choice("type", ("allow", "deny")) != "deny"
    read = Filter(allow, _read_names(section, "users"), _read_names(section, "groups"))
    if read == Filter(allow=False):
        section.warn("type", "a `deny` filter with no users or groups denies everybody, so the rule has no effect")
    return None if read == Filter() else read


def _read_names(section: Section, kind: str) -> Names | None:
    names = section.texts(kind)
    if len(names) == 1 and not _REGEX_CHARACTERS.isdisjoint(names[0]):
        try:
            searcher(names[0])
        except ValueError as error:
            section.error(kind, f"{quoted(names[0])} is not a regular expression in RE2 syntax: {quoted(str(error))}")
        return Names(pattern=names[0])
    listed = set()
    for name in names:
        if (message := name_error(kind, name)) is None:
            listed.add(name)
        elif len(names) == 1:
            section.error(kind, f"{message}; write a name or a regular expression")
        else:
            section.warn(kind, f"{message}, so it is ignored; a regular expression must be alone in its list")
    return Names(frozenset(listed)) if names else None


def check_rules(
    rules: list[tuple[Section, Rule]], queues: Mapping[str, QueuePolicy], marked_parents: Collection[str]
) -> None:
    """Report the rules whose fixed part cannot work, and those that no job reaches."""
    catch_all: Section | None = None
    earlier: dict[Rule, Section] = {}
    for section, rule in rules:
        if shadow := catch_all or earlier.get(rule):
            section.warn("name", f"this rule has no effect: the one on line {shadow.line} takes all its jobs first")
        earlier.setdefault(rule, section)
        path, is_whole = _fixed_part(rule)
        if not path:
            continue
        if error := _target_error(rule, path, is_whole, queues, marked_parents):
            section.error("value", error)
        elif is_whole and path in queues and not queues[path].is_leaf:
            section.warn("value", f"this rule has no effect: {path} has children, and only leaves hold jobs")
        elif is_whole and not rule.filter and not rule.parent and queues[ROOT].submit_acl.everybody:
            catch_all = catch_all or section


def _fixed_part(rule: Rule) -> tuple[str, bool]:
    """The path that the `fixed` rules at the head of the chain give, and whether they are all of it."""
    path, is_whole = _fixed_part(rule.parent) if rule.parent else ("", True)
    if rule.name != "fixed" or not is_whole:
        return path, False
    return rule.value if is_absolute(rule.value) else f"{path or ROOT}.{rule.value}", True


def _target_error(
    rule: Rule, path: str, is_whole: bool, queues: Mapping[str, QueuePolicy], marked_parents: Collection[str]
) -> str | None:
    if error := path_error(path):
        return error
    if is_reserved(path):
        return f"{RECOVERY_QUEUE} is kept for jobs that are found running; choose another queue"
    nearest = nearest_existing(path, queues)
    if queues[nearest].is_leaf and not (is_whole and nearest == path):
        return f"the rule puts queues below {nearest}, which is a leaf; give that queue `parent: true`"
    if nearest != path and not rule.create:
        return f"the rule's queue {path} is not declared; declare it, or add `create: true`"
    if is_whole and path in marked_parents:
        return f"the rule's queue {path} is a parent, and only leaves hold jobs; name a leaf"
    return None
