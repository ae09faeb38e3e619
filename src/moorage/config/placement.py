"""Placement rules: which queue a job goes to.

Each rule names a queue or passes the job on to the next, and `root.default` is tried last. Three things end the
search at once, as they do in YuniKorn: a malformed name, a parent rule that names a leaf, and a new queue whose
parent is draining.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from moorage.config.names import ROOT, name_error, parent_path, path_error
from moorage.config.policy import QueuePolicy, Rule
from moorage.model.errors import quoted
from moorage.model.events import Submit

RECOVERY_QUEUE = "root.@recovery@"
DEFAULT_QUEUE = "root.default"


class Refused(Exception):
    """No queue takes the job. The message is the reason to give its user."""


class QueueState(Protocol):
    @property
    def policy(self) -> QueuePolicy: ...

    @property
    def draining(self) -> bool: ...


class _Skipped(Struct, frozen=True):
    """Why a rule does not apply to the job."""

    reason: str


def place(rules: Sequence[Rule], queues: Mapping[str, QueueState], job: Submit, groups: Sequence[str]) -> str:
    """The full path of the job's leaf, which exists or is to be created. Raises Refused."""
    if error := name_error("users", job.user):
        raise Refused(error)
    skipped: list[tuple[Rule | str, _Skipped]] = []
    for rule in rules:
        outcome = _resolve(rule, queues, job, groups)
        if isinstance(outcome, str):
            outcome = _check_access(outcome, queues, job.user, groups)
            if isinstance(outcome, str):
                return outcome
        skipped.append((rule, outcome))
    if DEFAULT_QUEUE in queues:
        outcome = _check_access(DEFAULT_QUEUE, queues, job.user, groups)
        if isinstance(outcome, str):
            return outcome
        skipped.append(("fallback", outcome))
    reasons = "; ".join(f"{outcome.reason} (rule `{rule}`)" for rule, outcome in skipped)
    raise Refused(f"no placement rule gives a queue: {reasons}")


def is_absolute(path: str) -> bool:
    return path.partition(".")[0] == ROOT


def is_reserved(path: str) -> bool:
    return f"{path}.".startswith(RECOVERY_QUEUE + ".")


def nearest_existing(path: str, queues: Mapping[str, object]) -> str:
    """`path` itself or its closest ancestor among `queues`, which hold root."""
    while path not in queues:
        path = parent_path(path)
    return path


def _resolve(
    rule: Rule, queues: Mapping[str, QueueState], job: Submit, groups: Sequence[str], as_parent: bool = False
) -> str | _Skipped:
    name = _asked_name(rule, job).lower()
    if not name:
        return _Skipped("the job names no queue" if rule.name == "provided" else f"the job has no tag `{rule.value}`")
    if rule.filter is not None and not rule.filter.passes(job.user, groups):
        return _Skipped(f"the filter leaves out user {job.user}")
    # A user, or a namespace, may well be called root; only a parent rule can mean the top queue by it.
    if rule.name != "user" and is_absolute(name) and (as_parent or name != ROOT):
        path = _checked(name, queues)
    else:
        name = name if rule.name == "fixed" else name.replace(".", "_dot_")
        path = _checked(f"{ROOT}.{name}", queues)
        if rule.parent is not None:
            parent = _resolve(rule.parent, queues, job, groups, as_parent=True)
            if isinstance(parent, _Skipped):
                return parent
            if parent in queues and queues[parent].policy.is_leaf:
                raise Refused(f"the parent of rule `{rule}` gives {parent}, which is a leaf and can hold no queues")
            path = _checked(f"{parent}.{name}", queues)
    return path if rule.create or path in queues else _Skipped(f"queue {path} does not exist")


def _asked_name(rule: Rule, job: Submit) -> str:
    if rule.name == "provided":
        return job.queue or ""
    if rule.name == "tag":
        exact = job.tags.get(rule.value)
        return exact or next((text for tag, text in job.tags.items() if tag.lower() == rule.value), "")
    return job.user if rule.name == "user" else rule.value


def _checked(path: str, queues: Mapping[str, QueueState]) -> str:
    if path not in queues and (error := path_error(path)):
        raise Refused(f"the job cannot go to {quoted(path)}: {error}")
    return path


def _check_access(path: str, queues: Mapping[str, QueueState], user: str, groups: Sequence[str]) -> str | _Skipped:
    if is_reserved(path):
        return _Skipped(f"{RECOVERY_QUEUE} is kept for jobs that were found running")
    nearest = nearest_existing(path, queues)
    queue = queues[nearest]
    if not _may_submit(nearest, queues, user, groups):
        return _Skipped(f"no submitacl or adminacl at or above {nearest} admits user {user}")
    if nearest == path:
        if not queue.policy.is_leaf:
            return _Skipped(f"{path} is a parent, and only leaves hold jobs")
        return _Skipped(f"{path} is draining") if queue.draining else path
    if queue.policy.is_leaf:
        return _Skipped(f"{path} cannot be created below the leaf {nearest}")
    if queue.draining:
        raise Refused(f"{path} cannot be created, because {nearest} is draining")
    return path


def _may_submit(path: str, queues: Mapping[str, QueueState], user: str, groups: Sequence[str]) -> bool:
    # From the top, because most configurations open root to everybody.
    level = ""
    for name in path.split("."):
        level = f"{level}.{name}" if level else name
        policy = queues[level].policy
        if policy.submit_acl.admits(user, groups) or policy.admin_acl.admits(user, groups):
            return True
    return False
