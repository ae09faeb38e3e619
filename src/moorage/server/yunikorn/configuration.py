"""The active `queues.yaml` and its placement rules, as YuniKorn shows them."""

import re
from collections.abc import Mapping
from typing import Any

from moorage.config.filters import Names
from moorage.config.load import checksum
from moorage.config.placement import RECOVERY_QUEUE, is_absolute
from moorage.config.policy import Rule
from moorage.config.problems import Report
from moorage.config.section import Section
from moorage.model.codec import encoder
from moorage.server.yunikorn.formats import Fields, present

_SECRET = re.compile(r"passw|secret|token|credential|private|api.?key", re.IGNORECASE)


def configuration(text: str, extra: Mapping[str, str], as_json: bool) -> bytes:
    import yaml

    from moorage.config.document import parse

    report = Report()
    fields = _Fields(as_json)
    whole = fields(
        Partitions=[
            _partition(part, fields) for part in Section(parse(text, report), "", report).sections("partitions")
        ],
        Checksum=checksum(text),
        Extra={name: value for name, value in extra.items() if not _SECRET.search(name)},
    ) | fields.always(DeadlockDetectionEnabled=False, DeadlockTimeoutSeconds=60)
    if as_json:
        return encoder.encode({"Extra": {}} | whole)
    dumped: bytes = yaml.dump(whole, Dumper=yaml.CSafeDumper, sort_keys=False, encoding="utf-8")
    return dumped


class _Fields:
    """In JSON, keys are capitalised and empty sections are written out. In YAML, neither."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json

    def __call__(self, **fields: object) -> Fields:
        return self.always(**present(**fields))

    def always(self, **fields: object) -> Fields:
        return fields if self._as_json else {name.lower(): value for name, value in fields.items()}

    def sections(self, **fields: object) -> Fields:
        return fields if self._as_json else self(**fields)


def _partition(section: Section, fields: _Fields) -> Fields:
    queues = [_queue(queue, fields) for queue in section.sections("queues")]
    if [queue.text("name").lower() for queue in section.sections("queues")] != ["root"]:
        queues = [fields(Name="root", Parent=True, Queues=queues)]
    preemption, sorting = section.section("preemption"), section.section("nodesortpolicy")
    weights = {name: float(text) for name, text, _ in sorting.section("resourceweights").entries()}
    order = section.text("nodesortpolicy") if section.is_text("nodesortpolicy") else sorting.text("type")
    return fields(
        Name=section.text("name") or "default",
        Queues=queues,
        PlacementRules=[_rule(rule, fields) for rule in section.sections("placementrules")],
        Limits=_limits(section, fields),
    ) | fields.sections(
        Preemption=fields.always(
            Enabled=preemption.flag("enabled", default=True),
            QuotaPreemptionEnabled=preemption.flag("quotapreemptionenabled"),
        ),
        NodeSortPolicy=fields(Type=order, ResourceWeights=weights),
        UserGroupResolver=fields(Type=section.section("usergroupresolver").text("type")),
    )


def _queue(section: Section, fields: _Fields) -> Fields:
    children = [_queue(child, fields) for child in section.sections("queues")]
    return (
        fields(Name=section.text("name"), Parent=bool(children) or section.flag("parent"))
        | _template(section, fields)
        | fields(AdminACL=section.text("adminacl"), SubmitACL=section.text("submitacl"))
        | fields.sections(ChildTemplate=_template(section.section("childtemplate"), fields))
        | fields(Queues=children, Limits=_limits(section, fields))
    )


def _template(section: Section, fields: _Fields) -> Fields:
    resources = section.section("resources")
    return fields.sections(
        Resources=fields(Guaranteed=_entries(resources, "guaranteed"), Max=_entries(resources, "max"))
    ) | fields(MaxApplications=section.count("maxapplications"), Properties=_entries(section, "properties"))


def _limits(section: Section, fields: _Fields) -> list[Fields]:
    return [
        fields(
            Limit=limit.text("limit"),
            Users=limit.texts("users"),
            Groups=limit.texts("groups"),
            MaxResources=_entries(limit, "maxresources"),
            MaxApplications=limit.count("maxapplications"),
        )
        for limit in section.sections("limits")
    ]


def _rule(section: Section, fields: _Fields) -> Fields:
    rule_filter = section.section("filter")
    return fields(
        Name=section.text("name"),
        Create=section.flag("create"),
        Parent="parent" in section and _rule(section.section("parent"), fields),
        Value=section.text("value"),
    ) | fields.sections(
        Filter=fields.sections(Type=rule_filter.text("type"))
        | fields(Users=rule_filter.texts("users"), Groups=rule_filter.texts("groups"))
    )


def _entries(section: Section, key: str) -> dict[str, str]:
    return {name: text for name, text, _ in section.section(key).entries()}


def placement_rules(rules: tuple[Rule, ...]) -> list[Fields]:
    return [*map(_active_rule, rules), {"name": "recovery", "parameters": {"queue": RECOVERY_QUEUE}}]


def _active_rule(rule: Rule) -> Fields:
    parameters = {"create": str(rule.create).lower()}
    if rule.name == "tag":
        parameters["tagName"] = rule.value
    elif rule.name == "fixed":
        parameters |= {"queue": rule.value, "qualified": str(is_absolute(rule.value)).lower()}
    rule_filter = rule.filter and {
        "type": "allow" if rule.filter.allow else "deny",
        **_names("user", rule.filter.users),
        **_names("group", rule.filter.groups),
    }
    return present(
        name=rule.name, parameters=parameters, filter=rule_filter, parentRule=rule.parent and _active_rule(rule.parent)
    )


def _names(kind: str, names: Names | None) -> dict[str, Any]:
    return present(**{f"{kind}List": sorted(names.listed), f"{kind}Exp": names.pattern}) if names else {}
