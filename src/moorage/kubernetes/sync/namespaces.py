"""A namespace's quota annotations, as the job tags that placement rules and dynamic queues read."""

from collections.abc import Callable, Mapping

import msgspec

from moorage.config.dynamic import GUARANTEE_TAG, MAX_JOBS_TAG, QUOTA_TAG, amounts_tag
from moorage.kubernetes.api.objects import Namespace
from moorage.kubernetes.api.quantity import amounts_of, capped
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.labels import PREFIX
from moorage.model.errors import quoted

QUOTA = PREFIX + "namespace.quota"
GUARANTEE = PREFIX + "namespace.guaranteed"
MAX_JOBS = PREFIX + "namespace.maxApps"
PARENT_QUEUE = PREFIX + "parentqueue"
OLD_QUOTAS = {"cpu": PREFIX + "namespace.max.cpu", "memory": PREFIX + "namespace.max.memory"}

Tags = dict[str, str]


class NamespaceTags:
    """A malformed annotation keeps its last good value, so that a typo does not remove a quota."""

    def __init__(self, cluster: Cluster, on_edit: Callable[[str, Tags], None]) -> None:
        self._namespaces = cluster.namespaces.items
        self._on_edit = on_edit
        self._read: dict[str, tuple[Tags, list[str]]] = {}
        cluster.namespaces.handlers.append(self._changed)

    def of(self, namespace: str) -> tuple[Tags, list[str]]:
        """The tags, and what is wrong with the annotations."""
        return self._read.get(namespace) or ({"namespace": namespace}, [])

    def last_good(self) -> dict[str, Tags]:
        """By uid, the tags of the namespaces whose annotations are malformed."""
        return {self._namespaces[name].metadata.uid: tags for name, (tags, errors) in self._read.items() if errors}

    def restore(self, last_good: Mapping[str, Tags]) -> None:
        """Restore the tags from an earlier leader's checkpoint."""
        for namespace in self._namespaces.values():
            if known := last_good.get(namespace.metadata.uid):
                self._update(namespace, known | self.of(namespace.key)[0])

    def _changed(self, old: Namespace | None, new: Namespace | None) -> None:
        if new:
            self._update(new, self.of(new.key)[0])
        elif old:
            self._read.pop(old.key, None)

    def _update(self, new: Namespace, before: Tags) -> None:
        annotations = {key: value for key, value in new.metadata.annotations.items() if value}
        tags, errors = {"namespace": new.key}, []
        for key, tag, read in _readers(annotations):
            try:
                tags[tag] = read(annotations[key])
            except (ValueError, msgspec.DecodeError) as error:
                outcome = "its last good value applies" if tag in before else "it is ignored"
                errors.append(f"the annotation {key} of namespace {new.key} is malformed, and {outcome}: {error}")
                tags |= {tag: before[tag]} if tag in before else {}
        is_edit = new.key in self._read and self._read[new.key][0] != tags
        self._read[new.key] = tags, errors
        if is_edit:
            self._on_edit(new.key, tags)


def _readers(annotations: Mapping[str, str]) -> list[tuple[str, str, Callable[[str], str]]]:
    readers: list[tuple[str, str, Callable[[str], str]]] = [
        (QUOTA, QUOTA_TAG, _amounts_in_json),
        (GUARANTEE, GUARANTEE_TAG, _amounts_in_json),
        (MAX_JOBS, MAX_JOBS_TAG, _count),
        (PARENT_QUEUE, "namespace.parentqueue", str),
    ]
    old = {resource: annotations[key] for resource, key in OLD_QUOTAS.items() if key in annotations}
    if old and QUOTA not in annotations:
        readers.append((OLD_QUOTAS[min(old)], QUOTA_TAG, lambda _: _amounts_tag(old)))
    return [reader for reader in readers if reader[0] in annotations]


def _amounts_in_json(text: str) -> str:
    written = msgspec.json.decode(text, type=dict[str, str | int | float])
    return _amounts_tag({name: str(size) for name, size in written.items()})


def _amounts_tag(quantities: Mapping[str, str]) -> str:
    amounts = amounts_of(quantities)
    sizes = capped(amounts)
    return amounts_tag({name: sizes.get(name, 0) for name in amounts})


def _count(text: str) -> str:
    if not text.strip().isdecimal():
        raise ValueError(f"{quoted(text)} is not a whole number")
    return text.strip()
