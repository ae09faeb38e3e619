"""Brings a victim index that is far behind up to date in small steps, before a preemptor would do so in one."""

from moorage.engine.partition.partition import Partition

MAX_UNINDEXED_CHANGES = 4000
NODES_AT_A_TIME = 16
STEPS_PER_NODE = 4


class VictimIndexing:
    """It keeps its own count. An explanation also updates the index, and must not change where a slice ends."""

    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._indexed_changes = 0
        self._nodes_left = 0

    def is_due(self) -> bool:
        partition = self._partition
        changes = partition.allocations + partition.node_set.releases
        if (behind := changes - self._indexed_changes) > MAX_UNINDEXED_CHANGES:
            self._indexed_changes, self._nodes_left = changes, min(behind, len(partition.node_set.nodes))
        return self._nodes_left > 0

    def index_some(self) -> int:
        """Returns the steps that this counts as."""
        self._partition.node_prices.catch_up(NODES_AT_A_TIME)
        self._nodes_left -= NODES_AT_A_TIME
        return NODES_AT_A_TIME * STEPS_PER_NODE
