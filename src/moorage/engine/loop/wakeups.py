"""Between rounds: bringing the order up to date, and making candidates of just the classes that a change may help."""

from moorage.engine.bitmaps.slots import except_for
from moorage.engine.loop.candidates import MAX_NODES_ASKED, Candidates
from moorage.engine.partition.partition import Partition
from moorage.engine.state.quota import Quota
from moorage.engine.vectors import ALL


class Wakeups:
    def __init__(self, partition: Partition, candidates: Candidates) -> None:
        self._partition = partition
        self._candidates = candidates
        self._index = partition.pending.index
        self._capacity: int | None = None
        self._change_seq = self._version = self._spec_version = self._service_changes = -1

    def catch_up(self) -> None:
        partition, node_set = self._partition, self._partition.node_set
        if node_set.capacity != self._capacity:
            self._capacity = node_set.capacity
            partition.tree.set_capacity(partition.capacity, partition.now)
            partition.pending.rerank_all()
        for job in partition.usage_changed:
            partition.pending.rerank(job)
        if self._index.all:
            self._candidates.catch_up()
            self._after_usage_changes()
            self._after_node_changes()
            self.after_task_changes()
        elif self._candidates.open_nodes or self._index.watched:
            self._candidates.release_quotas(list(self._index.watched))
            self._candidates.open_nodes.clear()
        self._change_seq, self._version, self._spec_version = (
            node_set.change_seq,
            node_set.version,
            node_set.spec_version,
        )
        self._service_changes, partition.changed_types = partition.service_changes, 0
        partition.usage_changed.clear()
        node_set.inter_task.changes.clear()

    def after_task_changes(self) -> bool:
        """Follow what starts, too, can change for others. Says whether that has made any class a candidate."""
        partition, candidates, index = self._partition, self._candidates, self._index
        is_woken = bool(index.watched) and candidates.release_changed_quotas(partition.now)
        if candidates.lacks_victims():
            is_woken |= candidates.retry_preemption(partition.changed_types, ())
        partition.changed_types = 0
        if changes := partition.node_set.inter_task.changes:
            concerned = candidates.barred if changes.is_incomplete or changes.has_ended_anti_affinity() else 0
            if changes.is_incomplete:
                concerned |= index.rules.with_any_rule()
            for constraints, has_started in changes if index.rules.groups else ():
                concerned |= index.rules.concerned_by(constraints, has_started)
            changes.clear()
            if concerned:
                candidates.retry_nodes(concerned)
                is_woken = True
        return is_woken

    def _after_usage_changes(self) -> None:
        candidates, index = self._candidates, self._index
        jobs = self._partition.usage_changed
        if index.by_quota.groups:
            quotas: dict[Quota, None] = {quota: None for job in jobs for quota in job.limiting_quotas}
            candidates.release_quotas(quotas)
            for quota in quotas:
                if (own := index.by_quota[quota]) & candidates.refusals.all:
                    candidates.refusals.update(quota)
                if candidates.no_member_fits:
                    candidates.no_member_fits = except_for(candidates.no_member_fits, own)
        if candidates.lacks_victims():
            candidates.retry_preemption(0, [queue for job in jobs for queue in job.queue.path_to_root])

    def _after_node_changes(self) -> None:
        partition, candidates, node_set = self._partition, self._candidates, self._partition.node_set
        changed = node_set.changed_since(self._change_seq) if node_set.change_seq != self._change_seq else ()
        candidates.open(changed)
        if node_set.version == self._version and partition.service_changes == self._service_changes:
            return
        # A node, its foreign use or its services have changed, and with them what could ever start there.
        feasibility = candidates.feasibility
        if len(changed) > MAX_NODES_ASKED or partition.service_changes != self._service_changes:
            feasibility.infeasible = 0
        for node in changed if feasibility.infeasible else ():
            feasibility.infeasible = except_for(feasibility.infeasible, candidates.fitting(node.allocatable))
        feasibility.feasible = 0
        candidates.release_quotas(list(self._index.watched))
        if node_set.version != self._version:
            candidates.retry_preemption(ALL, ())
        if node_set.spec_version != self._spec_version:
            candidates.retry_nodes(self._index.rules.with_any_rule() | candidates.barred)
