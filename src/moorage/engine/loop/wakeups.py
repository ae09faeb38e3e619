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
            if self._index.recycled:
                self._candidates.catch_up()
            if partition.usage_changed:
                self._after_usage_changes()
            self._after_node_changes()
            self.after_task_changes()
        elif self._candidates.open_nodes or self._index.watched or self._candidates.deferred.nodes:
            self._candidates.deferred.nodes.clear()
            self._candidates.holds.release(self._index.watched)
            self._candidates.open_nodes.clear()
        self._change_seq, self._version, self._spec_version = (
            node_set.change_seq,
            node_set.version,
            node_set.spec_version,
        )
        self._service_changes, partition.changed_types = partition.service_changes, 0
        partition.usage_changed.clear()
        partition.unreserved.clear()
        node_set.inter_task.changes.clear()

    def after_task_changes(self) -> bool:
        """Follow what starts, too, can change for others. Says whether that has made any class a candidate."""
        partition, candidates, index = self._partition, self._candidates, self._index
        is_woken = bool(index.watched) and candidates.holds.release_changed(partition.now)
        if index.may_preempt:
            candidates.preemptors.follow_tasks()
        partition.changed_types = 0
        if partition.node_set.inter_task.changes:
            is_woken |= self._after_rule_changes()
        return is_woken

    def _after_rule_changes(self) -> bool:
        """Where a rule reaches no further than one node, that node is open anyway: a task has just left it."""
        candidates, rules, node_set = self._candidates, self._index.rules, self._partition.node_set
        changes = node_set.inter_task.changes
        anywhere, on_its_node = rules.with_any_rule() | candidates.barred if changes.is_incomplete else 0, 0
        if changes.is_incomplete:
            candidates.closed.by_scope.clear()
        for constraints, node, has_started in changes if rules.groups or candidates.barred else ():
            if has_started:
                anywhere |= rules.following(constraints)
                continue
            for scope, classes in rules.freed_by(constraints, candidates.barred):
                if classes and candidates.closed.by_scope:
                    candidates.closed.reopen(classes, node, scope)
                if node_set.is_alone_in(node, scope):
                    on_its_node |= classes
                else:
                    anywhere |= classes
        changes.clear()
        if anywhere or on_its_node:
            candidates.retry_rules(anywhere, on_its_node)
        return bool(anywhere or on_its_node)

    def _after_usage_changes(self) -> None:
        candidates, index = self._candidates, self._index
        jobs = self._partition.usage_changed
        if index.by_quota.groups:
            quotas: dict[Quota, None] = {quota: None for job in jobs for quota in job.limiting_quotas}
            if index.watched:
                candidates.holds.release(quotas)
            for quota in quotas:
                if (own := index.by_quota[quota]) and own & candidates.refusals.all:
                    candidates.refusals.update(quota)
                if candidates.no_member_fits:
                    candidates.no_member_fits = except_for(candidates.no_member_fits, own)
        if index.may_preempt and candidates.preemptors.has_obstacles():
            candidates.preemptors.note_usage([queue for job in jobs for queue in job.queue.path_to_root])

    def _after_node_changes(self) -> None:
        partition, candidates, node_set = self._partition, self._candidates, self._partition.node_set
        changed = node_set.changed_since(self._change_seq) if node_set.change_seq != self._change_seq else ()
        deferred = candidates.deferred
        if deferred.nodes:
            changed = [
                *changed,
                *filter(deferred.nodes.__contains__, partition.unreserved),
                *deferred.take_due(partition.now),
            ]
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
        candidates.holds.release(self._index.watched)
        if node_set.version != self._version:
            candidates.preemptors.note_types(ALL)
        if node_set.spec_version != self._spec_version:
            candidates.closed.by_scope.clear()
            candidates.retry_nodes(self._index.rules.with_any_rule() | candidates.barred)
