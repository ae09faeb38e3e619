"""Shows and changes jobs:
scontrol hold|release|requeue JOB...
scontrol update JobId=JOB [TimeLimit=[+|-]TIME] [Partition=NAME] [Nice=N] [ArrayTaskThrottle=N]
scontrol show job [JOB] | hostnames [LIST] | config"""

import os
import time

from moorage.host.api.jobs import MAX_TASKS
from moorage.model.errors import MoorageError, quoted
from moorage.slurm import CLUSTER_NAME, VERSION
from moorage.slurm.columns import escaped
from moorage.slurm.ids import read_target, read_targets
from moorage.slurm.options import Given, Options, unsupported
from moorage.slurm.records import MIN_JOB_AGE, Record, find
from moorage.slurm.sacct import resources
from moorage.slurm.session import client, outlast_own_job, print_error, print_lines
from moorage.slurm.units import expand_hosts, format_duration, format_moment, read_count, read_integer, read_time_limit

OPTIONS = Options("--oneliner,-o --details,-d --all,-a --quiet,-Q --clusters,-M=")
_CONFIGURATION = {
    "ClusterName": CLUSTER_NAME,
    "MaxArraySize": MAX_TASKS,
    "MinJobAge": f"{MIN_JOB_AGE} sec",
    "SLURM_VERSION": VERSION,
}


def main(given: Given, arguments: list[str]) -> int:
    try:
        match [word.lower() for word in arguments[:2]]:
            case ["hold" | "uhold" | "release" | "requeue" as verb, _]:
                return _act(verb, arguments[1:])
            case ["update", "job"] if arguments[2:]:
                _update([f"JobId={arguments[2]}", *arguments[3:]])
            case ["update", _]:
                _update(arguments[1:])
            case ["show", "job" | "jobs" | "jobid"]:
                _show_jobs(",".join(arguments[2:]), "oneliner" in given)
            case ["show", "hostnames" | "hostname"]:
                hosts = expand_hosts(",".join(arguments[2:]) or os.environ.get("SLURM_JOB_NODELIST", ""))
                if not hosts:
                    raise MoorageError("host list is empty")
                print_lines(map(escaped, hosts))
            case ["show", "config"]:
                print_lines(f"{name:<23} = {value}" for name, value in _CONFIGURATION.items())
            case _:
                raise unsupported(quoted(" ".join(["scontrol", *arguments[:2]])), "--help lists what it does")
    except ValueError as error:
        raise MoorageError(str(error)) from None
    return 0


def _act(verb: str, words: list[str]) -> int:
    outlast_own_job()
    status, act = 0, {"release": client().release, "requeue": client().requeue}.get(verb, client().hold)
    for job, tasks in read_targets(",".join(words).lower().replace("jobid=", "")):
        try:
            act(job, tasks)
        except MoorageError as error:
            print_error(error)
            status = 1
    return status


def _update(words: list[str]) -> None:
    values = {name.lower(): value for name, _, value in (word.partition("=") for word in words)}
    job, tasks = read_target(values.pop("jobid", "") or values.pop("job", ""))
    if unknown := values.keys() - {"timelimit", "partition", "nice", "arraytaskthrottle"}:
        raise unsupported(
            f"changing {quoted(unknown.pop())}", "it changes TimeLimit, Partition, Nice and ArrayTaskThrottle"
        )
    if tasks:
        raise unsupported("changing one task of an array")
    limit = None
    if (text := values.get("timelimit")) is not None:
        if not (limit := read_time_limit(text.lstrip("+-"))):
            raise unsupported("removing a time limit")
        if text[0] in "+-":
            if not (before := client().job(job).job.request.time):
                raise MoorageError(f"job {job} has no time limit to add to")
            limit = round(before) + (limit if text[0] == "+" else -limit)
    throttle = values.get("arraytaskthrottle")
    client().update(
        job,
        time=limit,
        queue=values.get("partition"),
        priority=-read_integer(values["nice"]) if "nice" in values else None,
        max_running=None if throttle is None else MAX_TASKS if throttle == "0" else read_count(throttle),
    )


def _show_jobs(ids: str, on_one_line: bool) -> None:
    records = find(Given(), read_targets(ids) or None, since=None if ids else time.time() - MIN_JOB_AGE)
    if ids and not records:
        raise MoorageError("slurm_load_jobs error: Invalid job id specified")
    # Programs split this at spaces and equals signs, so users' text must not be able to add a field.
    described = (
        [
            " ".join(f"{name}={escaped(str(value), '=' * (name != 'TRES'))}" for name, value in line.items())
            for line in _describe(record)
        ]
        for record in records
    )
    texts = [" ".join(lines) if on_one_line else "\n   ".join(lines) + "\n" for lines in described]
    print_lines(texts or ["No jobs in the system"])


def _describe(record: Record) -> list[dict[str, object]]:
    job, request = record.job, record.job.request
    array = {"ArrayJobId": job.id, "ArrayTaskId": record.index()} if record.indices else {}
    return [
        {"JobId": job.id, **array, "JobName": job.name},
        {"UserId": job.user, "Priority": request.priority, "Account": record.account() or "(null)"},
        {"JobState": record.state, "Reason": record.reason(), "Dependency": record.dependencies() or "(null)"},
        {"Requeue": int(request.requeue), "ExitCode": record.exit_code()},
        {"RunTime": format_duration(record.elapsed()), "TimeLimit": format_duration(request.time)},
        {"SubmitTime": format_moment(job.submitted)},
        {"StartTime": format_moment(record.start), "EndTime": format_moment(record.expected_end())},
        {"Partition": record.partition()},
        {"NodeList": record.node_list() or "(null)"},
        {"NumNodes": record.nodes(), "NumCPUs": record.cpus(), "NumTasks": record.tasks()},
        {"TRES": resources(record)},
        {"WorkDir": record.directory() or "(null)"},
        {"Comment": request.comment or "(null)"},
    ]
