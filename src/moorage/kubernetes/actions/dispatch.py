"""What each of the engine's decisions means for a pod."""

import logging

from moorage.kubernetes.actions.binder import Binder
from moorage.kubernetes.actions.evictor import Evictor
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.event_recorder import EventRecorder
from moorage.kubernetes.sync.job_grouper import JobGrouper
from moorage.kubernetes.sync.records import TIMED_OUT, Explanation, PodRecord
from moorage.model.decisions import Decision, Drop, Lost, Nominate, Notice, Place, Preempt, RejectNode
from moorage.model.text.sentences import describe_eviction

log = logging.getLogger(__name__)


class Dispatcher:
    """Its handlers run inside the engine's call, so none of them may apply an event."""

    def __init__(
        self, cluster: Cluster, jobs: JobGrouper, binder: Binder, evictor: Evictor, events: EventRecorder
    ) -> None:
        self._cluster = cluster
        self._jobs = jobs
        self._binder = binder
        self._evictor = evictor
        self._events = events

    def dispatch(self, decision: Decision) -> None:
        match decision:
            case Place() | Lost() | Preempt() | Nominate() | Drop():
                record = self._jobs.find(decision.job, decision.task)
                if record and record.task:
                    self._dispatch_for(record, decision)
            case Notice() if (job := self._jobs.by_id.get(decision.job)) and job.pods:
                self._events.warn(job.main_pod, "GangScheduling" if job.workload else "Scheduling", decision.message)
            case RejectNode() if node := self._cluster.nodes.items.get(decision.node):
                log.error("node %s is rejected: %s", decision.node, decision.reason)
                self._events.warn(node, "NodeRejected", decision.reason)

    def _dispatch_for(self, record: PodRecord, decision: Place | Lost | Preempt | Nominate | Drop) -> None:
        match decision:
            case Place() if decision.node != record.node:
                record.node, record.nominated = decision.node, ""
                if not record.pod.spec.node_name:
                    self._binder.start(record, decision)
            case Lost():
                self._binder.finish(record)
                record.node = None
                self._cluster.retranslate_pod(record.pod.key)
            case Preempt() if record.bind and not record.bind.sent:
                self._binder.cancel_and_requeue(record.bind)
            case Preempt():
                record.evicted = True
                self._evictor.evict(record, describe_eviction(decision))
            case Nominate():
                record.nominated = decision.node or ""
            case Drop():
                message = "its gang did not find capacity within placeholderTimeoutInSeconds, and its style is Hard"
                record.task, record.fatal_reason = None, Explanation(TIMED_OUT, TIMED_OUT, message)
                self._cluster.retranslate_pod(record.pod.key)
