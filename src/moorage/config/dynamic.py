"""The policies of queues that placement rules create."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from moorage.config.policy import QueuePolicy, Template, effective_guarantee
from moorage.config.properties import inherit
from moorage.model.quantity import UNIT, VCORE, resource_name
from moorage.model.resources import UNLIMITED, Limit

QUOTA_TAG = "namespace.resourcequota"
GUARANTEE_TAG = "namespace.resourceguaranteed"
MAX_JOBS_TAG = "namespace.resourcemaxapps"
NAMESPACE_TAGS = frozenset((QUOTA_TAG, GUARANTEE_TAG, MAX_JOBS_TAG))


class _Quantity(Struct):
    value: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    """Thousandths of a core, or whole units of any other type."""


class _TaggedAmounts(Struct):
    resources: dict[str, _Quantity] = {}


def dynamic_queue(parent: QueuePolicy, name: str, is_leaf: bool) -> QueuePolicy:
    """A new child of `parent`. A leaf copies the template, and a parent only passes it on to its children."""
    copied = (parent.template if is_leaf else None) or Template()
    return QueuePolicy(
        path=f"{parent.path}.{name}",
        is_leaf=is_leaf,
        max=copied.max,
        guaranteed=copied.guaranteed,
        max_jobs=copied.max_jobs,
        properties=inherit(parent.properties, copied.properties),
        template=parent.template,
    )


def after_reload(old: QueuePolicy, parent: QueuePolicy) -> QueuePolicy:
    """A dynamic queue under its reloaded parent. Its properties are inherited again, but a leaf keeps its template."""
    if old.is_leaf:
        return replace(old, properties=inherit(parent.properties, old.template.properties if old.template else {}))
    return replace(old, properties=inherit(parent.properties, {}), template=parent.template)


def with_namespace_tags(policy: QueuePolicy, tags: Mapping[str, str]) -> QueuePolicy:
    """A dynamic leaf once a job with `tags` has arrived, or `policy` itself if that changes nothing."""
    changed = policy
    quota, guarantee = _amounts(tags.get(QUOTA_TAG, "")), effective_guarantee(_amounts(tags.get(GUARANTEE_TAG, "")))
    if quota or guarantee:
        changed = replace(changed, max=quota, guaranteed=guarantee)
    max_jobs = tags.get(MAX_JOBS_TAG, "")
    if max_jobs.isdecimal() and len(max_jobs) < 20 and int(max_jobs):
        changed = replace(changed, max_jobs=int(max_jobs))
    return policy if changed == policy else changed


def amounts_tag(amounts: Mapping[str, int]) -> str:
    """The text of a quota or guarantee tag, from thousandths by resource type."""
    values = {name: _Quantity(amount if name == VCORE else -(-amount // UNIT)) for name, amount in amounts.items()}
    return msgspec.json.encode(_TaggedAmounts(values)).decode()


@lru_cache(maxsize=1024)
def _amounts(tag: str) -> Limit:
    """The amounts in a tag. An unreadable tag sets no limit."""
    try:
        tagged = msgspec.json.decode(tag, type=_TaggedAmounts).resources
    except (ValueError, RecursionError, msgspec.DecodeError):
        return UNLIMITED
    values = {resource_name(name): quantity.value for name, quantity in tagged.items()}
    return Limit({name: value if name == VCORE else value * UNIT for name, value in values.items()})
