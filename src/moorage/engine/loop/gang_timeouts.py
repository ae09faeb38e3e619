"""When the timeout of a gang with a `style` begins: once it is the first of its leaf that fits only in part.

Only one gang of a leaf is timed at once, as only one could be holding the capacity that there is.
"""

from moorage.engine.gangs.lifecycle import start_gang_timeout
from moorage.engine.loop.candidates import Candidates
from moorage.engine.partition.partition import Partition
from moorage.engine.pending.classes import PendingClass, QueueHeap
from moorage.engine.state.jobs import Gang
from moorage.engine.state.quota import first_refusing


class GangTimeouts:
    def __init__(self, partition: Partition, candidates: Candidates) -> None:
        self._partition = partition
        self._candidates = candidates
        self.timed: dict[QueueHeap, Gang] = {}

    def consider(self, blocked: PendingClass) -> None:
        partition, leaf, gang = self._partition, blocked.leaf, blocked.first()
        assert isinstance(gang, Gang) and blocked.slot is not None
        if leaf not in self.timed and any(
            first_refusing(blocked.quotas, member, blocked.needs_slot) is None and partition.choice.best(member)
            for member in blocked.shape.members
        ):
            self.timed[leaf] = gang
            start_gang_timeout(partition, gang)
        if leaf in self.timed:
            self._candidates.behind_timeout |= partition.pending.index.order.in_leaf(leaf)
        else:
            self._candidates.no_member_fits |= 1 << blocked.slot

    def forget_departed(self) -> bool:
        """Says whether any timed gang has left the pending queue."""
        departed = [leaf for leaf, gang in self.timed.items() if not gang.job_entries]
        for leaf in departed:
            del self.timed[leaf]
            self._candidates.behind_timeout &= ~self._partition.pending.index.order.in_leaf(leaf)
        return bool(departed)
