"""Searching and sorting nodes, and counting their free GPUs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from msgspec import Struct

from moorage.engine.views.nodes import NodeReader
from moorage.engine.views.partitions import PartitionReader
from moorage.model.quantity import MEMORY, VCORE
from moorage.model.text.wording import natural_key
from moorage.model.views import GpuCount, GpuModelView, NodeView
from moorage.server.api.params import NodeOrder, NodeParams
from moorage.server.http.responses import Pacer

_MAX_SEARCH_WORDS = 10


class ListedNode(Struct, frozen=True, gc=False):
    partition: PartitionReader
    node: NodeReader
    gpus: list[GpuCount]

    @property
    def total_gpus(self) -> int:
        return sum(count.total for count in self.gpus)

    @property
    def free_gpus(self) -> int:
        return sum(count.free for count in self.gpus)

    @property
    def failed_gpus(self) -> int:
        return sum(count.failed for count in self.gpus)

    def view(self) -> NodeView:
        return self.partition.node_view(self.node)


_ORDERS: dict[NodeOrder, Callable[[ListedNode], int]] = {
    "name": lambda listed: 0,
    "free-gpus": lambda listed: -listed.free_gpus,
    "free-cpus": lambda listed: -listed.node.free.get(VCORE, 0) * listed.node.schedulable,
    "free-memory": lambda listed: -listed.node.free.get(MEMORY, 0) * listed.node.schedulable,
    "tasks": lambda listed: -len(listed.node.tasks()),
}


async def list_nodes(partitions: list[PartitionReader], pacer: Pacer) -> list[ListedNode]:
    nodes = [(partition, node) for partition in partitions for node in partition.nodes()]
    return [ListedNode(partition, node, node.gpus()) async for partition, node in pacer.over(nodes)]


async def select_nodes(nodes: list[ListedNode], query: NodeParams, pacer: Pacer) -> list[ListedNode]:
    words, order = query.search.casefold().split()[:_MAX_SEARCH_WORDS], _ORDERS[query.sort]
    keyed = [
        ((order(listed), natural_key(listed.node.id)), listed)
        async for listed in pacer.over(nodes)
        if _passes(listed, query) and (not words or _is_found(listed, query.search, words))
    ]
    return [listed for _, listed in sorted(keyed, key=lambda each: each[0])]


def gpu_models(nodes: Iterable[ListedNode]) -> list[GpuModelView]:
    counts: defaultdict[str, list[GpuCount]] = defaultdict(list)
    for listed in nodes:
        for count in listed.gpus:
            counts[count.model].append(count)
    return [
        GpuModelView(
            model=model,
            total=sum(count.total for count in each),
            free=sum(count.free for count in each),
            failed=sum(count.failed for count in each),
            nodes=len(each),
            nodes_by_free=dict(sorted(Counter(count.free for count in each).items())),
        )
        for model, each in sorted(counts.items(), key=lambda item: natural_key(item[0]))
    ]


def _passes(listed: ListedNode, query: NodeParams) -> bool:
    gpus = [count for count in listed.gpus if query.model is None or count.model.casefold() == query.model.casefold()]
    if (query.model and not gpus) or sum(count.free for count in gpus) < query.free_gpus:
        return False
    if query.state == "failed-gpu":
        return bool(listed.failed_gpus)
    return query.state is None or listed.node.schedulable == (query.state == "schedulable")


def _is_found(listed: ListedNode, search: str, words: list[str]) -> bool:
    """A label's value may hold spaces, so the whole search is tried as one label before it is taken as words."""
    pairs = [*listed.node.labels.items(), *(("model", count.model) for count in listed.gpus)]
    labels = {f"{name}={value}".casefold() for name, value in pairs}
    text = " ".join([listed.node.id, *(value for _, value in pairs)]).casefold()
    return search.strip().casefold() in labels or all(word in (labels if "=" in word else text) for word in words)
