"""Cancels or signals jobs: scancel [OPTION...] [JOB...]"""

import signal

from moorage.host.api.jobs import SignalTarget
from moorage.host.client.options import read_signal
from moorage.model.errors import MoorageError
from moorage.slurm.ids import Target, read_targets
from moorage.slurm.options import Given, Options
from moorage.slurm.records import find
from moorage.slurm.session import client, outlast_own_job, print_notice

OPTIONS = Options("""
    --signal,-s= --batch,-b --full,-f --user,-u= --me --name,--jobname,-n= --partition,-p= --account,-A=
    --states,--state,-t=+ --clusters,-M= --quiet,-Q --verbose,-v --ctld
""")
_FILTERS = {"user", "me", "name", "partition", "account", "states"}


def main(given: Given, arguments: list[str]) -> int:
    """As in Slurm, it is no error if a job has ended or is unknown."""
    targets, filters = read_targets(",".join(arguments)), given.keys() & _FILTERS
    number = given.read("signal", read_signal)
    if not targets and (arguments or not filters):
        raise MoorageError("No job identification provided")
    # An unset variable, as in `scancel -u "$WHO"`, must not choose every job.
    if empty := [name for name in filters - {"me"} if not given.list(name)]:
        raise MoorageError(f"--{empty[0]} is empty")
    status, whole = 0, {target.job for target in targets if not target.tasks}
    chosen: dict[int, list[int]] = {}
    for record in find(given, targets or None, unfinished=True):
        is_whole = "states" not in given and (record.job.id in whole or not targets)
        chosen.setdefault(record.job.id, []).extend(() if is_whole else record.indices)
    outlast_own_job()
    for job, tasks in chosen.items():
        try:
            _act(Target(job, tuple(tasks)), number, given)
        except MoorageError as error:
            if client().jobs(ids=[job], unfinished=True).jobs:
                print_notice(f"error: Kill job error on job id {job}: {error}")
                status = 1
    return status


def _act(target: Target, number: int | None, given: Given) -> None:
    if number is None or number == signal.SIGKILL:
        client().cancel(*target)
        return
    # No process has a handler for the signals that stop and continue it.
    to_all = "full" in given or number in (signal.SIGSTOP, signal.SIGCONT)
    processes: SignalTarget = "all" if to_all else "main" if "batch" in given else "child-handlers"
    client().signal(target.job, number, target.tasks, target=processes)
