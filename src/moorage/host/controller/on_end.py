"""Runs the command of `--on-end`, once for each end of a job.

It runs outside the queue, because a notice must not wait for a turn. So it is limited in time and in number.
"""

import logging
from collections import Counter, defaultdict, deque
from functools import partial

from msgspec import Struct

from moorage.host.api.settings import Settings
from moorage.host.controller.dispatcher import Dispatcher
from moorage.host.controller.launch import job_variables
from moorage.host.controller.store import Store, StoredJob
from moorage.host.machine.gpus import Gpus
from moorage.host.machine.runs import Runs
from moorage.host.supervisor.messages import Launch, Record

TIME_LIMIT_SECONDS = 60
GRACE_SECONDS = 5
AT_ONCE_PER_USER = 4
_METADATA = "on_end/"

log = logging.getLogger(__name__)


class Due(Struct, frozen=True):
    job: int
    uid: int
    variables: dict[str, str]


class OnEndCommands:
    def __init__(self, store: Store, runs: Runs, dispatcher: Dispatcher, gpus: Gpus, settings: Settings) -> None:
        self.due = store.metadata_under(_METADATA, Due)
        """By run name. Each is stored with its job's end, and stays until it has run."""
        self._store, self._runs, self._dispatcher, self._gpus, self._settings = store, runs, dispatcher, gpus, settings
        self._waiting_by_user: defaultdict[int, deque[str]] = defaultdict(deque)
        self._running_by_user: Counter[int] = Counter()
        dispatcher.after_save.append(self._start_due)

    def recover(self) -> None:
        for name, due in list(self.due.items()):
            is_running, record = self._runs.adopt(name, partial(self._ended, name)), self._runs.record(name)
            if is_running or record:
                self._running_by_user[due.uid] += 1
                if not is_running:
                    self._ended(name, record)
            else:
                self._runs.forget(name)
                self._waiting_by_user[due.uid].append(name)

    def add(self, stored: StoredJob) -> None:
        job = stored.job
        ending = {"MOORAGE_JOB_STATE": job.state, "MOORAGE_EXIT_STATUS": str(job.exit_status), "MOORAGE_CPUS": "1"}
        name = f"{job.id}-end.{job.ended}"
        self.due[name] = Due(job.id, stored.owner.uid, job_variables(job) | ending)
        self._waiting_by_user[stored.owner.uid].append(name)
        self._store.stage_metadata(_METADATA + name, self.due[name])

    def _start_due(self) -> None:
        for uid, names in self._waiting_by_user.items():
            while names and self._running_by_user[uid] < AT_ONCE_PER_USER:
                self._running_by_user[uid] += 1
                name = names.popleft()
                self._start(name, self.due[name])

    def _start(self, name: str, due: Due) -> None:
        stored = self._store.stored_job(due.job)
        if stored is None or stored.owner.uid != due.uid:
            return self._ended(name, None)
        launch = Launch(
            owner=stored.owner,
            record=str(self._runs.record_path(name)),
            variables=due.variables | self._gpus.variables((), ()),
            log=str(self._dispatcher.log_path(due.job, next(stored.job.request.indices()))),
            log_limit=self._settings.log_limit,
            grace=GRACE_SECONDS,
            time_limit=TIME_LIMIT_SECONDS,
            is_on_end=True,
        )
        return self._dispatcher.start_run(name, due.job, launch, (), partial(self._ended, name))

    def _ended(self, name: str, record: Record | None) -> None:
        due = self.due.pop(name)
        self._running_by_user[due.uid] -= 1
        if record is None:
            log.warning("Job %s: its --on-end command could not be started", due.job)
        elif record.outcome is None:
            self._runs.kill_leftovers(name, record)
        self._store.stage_metadata(_METADATA + name, None)
        self._dispatcher.forget_after_save(name)
        self._dispatcher.save_soon()
