"""Loading and checking a `queues.yaml`. Checking is loading, so a file that passes is one that can be used."""

import math
import re
from contextlib import suppress
from os import PathLike
from typing import get_args

from moorage.config.acl import EVERYBODY
from moorage.config.names import DEFAULT_PARTITION, ROOT
from moorage.config.policy import NodeOrder, PartitionPolicy, Policy, QueuePolicy, Rule
from moorage.config.problems import ConfigError, Problem, Report, suggestion
from moorage.config.rules import check_rules, read_rules
from moorage.config.section import Section
from moorage.config.tree import TreeReader
from moorage.model.errors import quoted

__all__ = [
    "ConfigError",
    "Problem",
    "check",
    "check_file",
    "checksum",
    "default_policy",
    "load_file",
    "load_policy",
    "read_config",
]

MAX_BYTES = 8 * 2**20

_DEFAULT_TEXT = """
partitions:
  - name: default
    placementrules:
      - name: tag
        value: namespace
        create: true
    queues:
      - name: root
        submitacl: '*'
"""
_PARTITION_KEYS = ("name", "queues", "placementrules", "limits", "preemption", "nodesortpolicy", "usergroupresolver")
_RESOLVERS = ("os", "ldap")
_TOO_LARGE = Problem(1, None, f"a configuration may have at most {MAX_BYTES >> 20} MiB; is this the right file?")


def read_config(path: str | PathLike[str]) -> str:
    """The text of a UTF-8 file. Raises OSError or ConfigError."""
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ConfigError([_TOO_LARGE], str(path))
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError([Problem(line, None, "the file is not UTF-8 text; save it as UTF-8")], str(path)) from None


def load_policy(text: str, source: str = "") -> Policy:
    """Raises ConfigError, with every error in the text. `source` says where the text came from."""
    return _usable(*_read_text(text), source)


def load_file(path: str | PathLike[str]) -> tuple[Policy, list[Problem]]:
    """The policy and the warnings of a `queues.yaml`, or of a ConfigMap or Helm values that hold one."""
    policy, problems = _read_file(path)
    return _usable(policy, problems, str(path)), problems


def check(text: str) -> list[Problem]:
    """Every error and warning, in file order."""
    return _read_text(text)[1]


def check_file(path: str | PathLike[str]) -> list[Problem]:
    """Like `check`, for a file that `load_file` takes."""
    return _read_file(path)[1]


def _usable(policy: Policy | None, problems: list[Problem], source: str) -> Policy:
    errors = [problem for problem in problems if problem.severity == "error"]
    if errors or policy is None:
        raise ConfigError(errors, source)
    return policy


def _read_text(text: str) -> tuple[Policy | None, list[Problem]]:
    report = Report()
    try:
        return _read_policy(text, report), report.problems()
    except ConfigError as error:
        return None, error.problems


def _read_file(path: str | PathLike[str]) -> tuple[Policy | None, list[Problem]]:
    from moorage.config.embedded import find_embedded

    try:
        embedded = find_embedded(text := read_config(path))
    except ConfigError as error:
        return None, error.problems
    if embedded is None:
        return _read_text(text)
    policy, problems = _read_text(embedded.text)
    return policy, list(map(embedded.relocated, problems))


def default_policy() -> Policy:
    """What applies with no file or an empty one: a queue for each namespace, open to everybody."""
    root = QueuePolicy(ROOT, is_leaf=False, submit_acl=EVERYBODY)
    rules = (Rule("tag", "namespace", create=True),)
    return Policy((PartitionPolicy(DEFAULT_PARTITION, root, rules),), _DEFAULT_TEXT)


def checksum(text: str) -> str:
    """YuniKorn's name for a configuration: the SHA-256 of its text without the `checksum` entry."""
    import hashlib

    bare = re.sub(r"checksum: .{0,64}", "", text, count=1)
    return hashlib.sha256(bare.encode(errors="surrogatepass")).hexdigest().upper()


def _read_policy(text: str, report: Report) -> Policy:
    from moorage.config.document import parse

    if len(text) > MAX_BYTES:
        raise ConfigError([_TOO_LARGE])
    top = Section(parse(text, report), "a configuration", report).expect(("partitions", "checksum"))
    partitions: dict[str, PartitionPolicy] = {}
    for section in top.sections("partitions"):
        partition = _read_partition(section.expect(_PARTITION_KEYS))
        if partitions.setdefault(partition.name.lower(), partition) is not partition:
            section.error("name", f"two partitions are called {quoted(partition.name)}; rename one")
    if partitions:
        return Policy(tuple(partitions.values()), text)
    if not report.errors():
        top.warn("partitions", "there are no `partitions`, so the built-in configuration applies")
    return default_policy()


def _read_partition(section: Section) -> PartitionPolicy:
    name = section.text("name")
    preemption = section.section("preemption").expect(("enabled", "quotapreemptionenabled"))
    quota_preemption = preemption.flag("quotapreemptionenabled")
    rules = read_rules(section)
    tree = TreeReader(section, quota_preemption, creates_queues=any(rule.create for _, rule in rules))
    root = tree.read()
    check_rules(rules, tree.queues, tree.marked_parents)
    node_order, node_weights = _read_node_policy(section)
    return PartitionPolicy(
        name=DEFAULT_PARTITION if name.lower() in ("", DEFAULT_PARTITION) else name,
        root=root,
        rules=tuple(rule for _, rule in rules) or (Rule("provided"),),
        node_order=node_order or "fair",
        node_weights=node_weights,
        preemption=preemption.flag("enabled", default=True),
        quota_preemption=quota_preemption,
        resolver=_read_resolver(section.section("usergroupresolver").expect(("type",))),
    )


def _read_node_policy(partition: Section) -> tuple[NodeOrder | None, dict[str, float]]:
    if partition.is_text("nodesortpolicy"):
        return partition.choice("nodesortpolicy", get_args(NodeOrder)), {}
    section = partition.section("nodesortpolicy").expect(("type", "resourceweights"))
    weights = {}
    for name, text, line in section.section("resourceweights").resource_entries():
        weights[name] = math.nan
        with suppress(ValueError):
            weights[name] = float(text)
        if not 0 <= weights[name] <= 1e18:
            section.report(
                line, f"the weight of {quoted(name)} cannot be {quoted(text)}; write a number from 0 to 1e18"
            )
    if weights and not any(weights.values()):
        section.warn("resourceweights", "with every weight at 0, nodes are taken in order of name; raise one")
    return section.choice("type", get_args(NodeOrder)), weights


def _read_resolver(section: Section) -> str:
    kind = section.text("type").lower()
    if kind and kind not in _RESOLVERS:
        section.warn("type", f"the resolver {quoted(kind)} has no effect; {suggestion(kind, _RESOLVERS)}")
        return ""
    return kind
