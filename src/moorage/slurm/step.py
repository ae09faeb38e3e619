"""A job step: the tasks that srun starts within a job, as its own children. It needs no server."""

import math
import os
import shutil
import signal
import time

import msgspec

from moorage.host.api import output_paths
from moorage.host.api.jobs import Job, Request
from moorage.host.supervisor.command import THREAD_VARIABLES
from moorage.model.errors import MoorageError
from moorage.slurm import allocation, environment, file_names
from moorage.slurm.options import Given, unsupported
from moorage.slurm.session import print_notice
from moorage.slurm.step_slots import Slots
from moorage.slurm.step_streams import Streams
from moorage.slurm.units import read_time_limit

KILL_WAIT_SECONDS = 30
_DAY_SECONDS = 86_400
_FORWARDED = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_AWAITED = {*_FORWARDED, signal.SIGCHLD}
_GPU_LISTS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "MOORAGE_GPUS", "MOORAGE_GPU_UUIDS")
_GPU_SETTINGS = ("ROCR_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
_TASK_OPTIONS = {"ntasks", "ntasks-per-node", "ntasks-per-gpu"}
_GPU_OPTIONS = {"gpus", "gpus-per-node", "gpus-per-task", "gres"}


class Step:
    def __init__(self, given: Given, command: list[str]) -> None:
        self._given, self._command = given, command
        self._job = msgspec.json.decode(os.environ[environment.JOB_VARIABLE], type=environment.Allocation)
        if self._job.shape.nodes > 1 or "container-image" in given:
            raise unsupported("a step in other containers than its own")
        self._job_cpus, self._job_gpus = int(os.environ["MOORAGE_CPUS"]), len(_items(os.environ.get("MOORAGE_GPUS")))
        self._job_gpus = self._job_gpus or self._job.shape.gpus
        self._shape = self._read_shape()
        self._time_limit = given.read("time", read_time_limit)
        self._slots = Slots(os.environ[environment.STEPS_VARIABLE], self._job_cpus, self._job_gpus)
        self._running: dict[int, int] = {}
        """The tasks' numbers, by process id."""

    def run(self) -> int:
        """The highest of the tasks' exit statuses."""
        given, shape = self._given, self._shape
        # A step within a step would wait for its own parent.
        overlaps = "overlap" in given or "SLURM_STEP_ID" in os.environ
        gpus = list(range(shape.gpus)) if overlaps else self._slots.take(shape.cpus, shape.gpus)
        if "chdir" in given:
            os.chdir(given["chdir"])
            os.environ["PWD"] = os.getcwd()  # noqa: PTH109
        if not (program := shutil.which(self._command[0], path=os.pathsep.join([*os.get_exec_path(), "."]))):
            print_notice(f"error: {self._command[0]}: there is no such program, or it is not executable")
            return 2
        # srun has no handlers, so that a signal for the processes that have one reaches each task once.
        signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        append = allocation.appends(given) or self._job.appends or os.environ.get("MOORAGE_RESTARTS", "0") != "0"
        streams = Streams(append=append, label_width=len(str(shape.tasks - 1)) if "label" in given else None)
        step = self._slots.next_step()
        try:
            for task in range(shape.tasks):
                self._start(program, step, task, gpus, streams)
        except BaseException:
            self._signal_tasks(signal.SIGKILL)
            raise
        streams.start_input()
        status = self._wait()
        streams.finish()
        return status

    def _read_shape(self) -> allocation.Shape:
        """What srun's options leave open is the job's. A step that asks for no GPUs sees all the job's."""
        given, of_job = Given(self._given), self._job.shape
        if of_job.gpus_per_task and not given.keys() & _GPU_OPTIONS:
            given["gpus-per-task"] = str(of_job.gpus_per_task)
        if not given.keys() & _TASK_OPTIONS and of_job.tasks:
            given["ntasks"] = str(of_job.tasks)
        if given.keys() & {"cpus-per-gpu", "mem-per-gpu", "ntasks-per-gpu"} and not given.keys() & _GPU_OPTIONS:
            given["gpus"] = str(self._job_gpus)
        shape = allocation.read_shape(given, most_nodes=1)
        tasks = shape.tasks or 1
        cpus = shape.cpus_per_task or min(of_job.cpus_per_task, self._job_cpus // tasks)
        shape = shape._replace(tasks=tasks, cpus_per_task=cpus)
        for what, asked, held in ("CPUs", shape.cpus, self._job_cpus), ("GPUs", shape.gpus, self._job_gpus):
            if asked > held and not (what == "CPUs" and "overlap" in given):
                raise MoorageError(f"Unable to create step: it needs {asked} {what}, and the job has {held}")
        return shape

    def _start(self, program: str, step: int, task: int, gpus: list[int], streams: Streams) -> None:
        output = self._file_name("output", step, task)
        error = self._file_name("error", step, task) or output
        source = streams.shared_input() if self._shape.tasks > 1 else os.dup(0)
        files = [source, streams.output(output, 1, task), streams.output(error, 2, task)]
        pid = os.posix_spawn(
            program,
            self._command,
            self._variables(step, task, gpus),
            file_actions=[(os.POSIX_SPAWN_DUP2, file, number) for number, file in enumerate(files)],
            setsigmask=(),
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        )
        self._running[pid] = task
        for file in files:
            os.close(file)

    def _file_name(self, option: str, step: int, task: int) -> str | None:
        if (pattern := self._given.get(option, "all")) == "all":
            return None
        known: dict[str, str | int] = {"N": allocation.host_name(), "n": 0, "s": step, "t": task}
        ours = file_names.translate(
            os.devnull if pattern == "none" else pattern, is_array=self._job.is_array, known=known
        )
        job = Job(int(os.environ["MOORAGE_JOB_ID"]), self._job.name, self._job.user, "", Request(), 0)
        return output_paths.expand(ours, job, int(os.environ["MOORAGE_TASK_INDEX"]))

    def _variables(self, step: int, task: int, gpus: list[int]) -> dict[str, str]:
        shape, node = self._shape, allocation.host_name()
        found = environment.exported(self._given.get("export", "ALL"), os.environ)
        found |= {name: os.environ[name] for name in (*_GPU_LISTS, *_GPU_SETTINGS) if name in os.environ}
        slurm = {
            ("STEP_ID", "STEPID"): step,
            ("PROCID", "LOCALID"): task,
            ("NTASKS", "NPROCS", "STEP_NUM_TASKS", "TASKS_PER_NODE", "STEP_TASKS_PER_NODE"): shape.tasks,
            ("NNODES", "JOB_NUM_NODES", "STEP_NUM_NODES"): 1,
            ("NODELIST", "JOB_NODELIST", "STEP_NODELIST"): node,
            ("NODEID",): 0,
            ("GTIDS",): ",".join(map(str, range(shape.tasks))),
            ("CPUS_ON_NODE",): self._job_cpus,
            ("JOB_NAME",): self._job.name,
            ("CPUS_PER_TASK",): shape.cpus_per_task or None,
            ("NTASKS_PER_NODE",): self._given.get("ntasks-per-node"),
        }
        found |= {f"SLURM_{name}": str(value) for names, value in slurm.items() if value is not None for name in names}
        # The job's own thread counts are for one process with all its CPUs.
        threads = shape.cpus_per_task or max(1, self._job_cpus // shape.tasks)
        for name in map(bytes.decode, THREAD_VARIABLES):
            if found.get(name) in (None, str(self._job_cpus)):
                found[name] = str(threads)
        if shape.gpus or self._given.keys() & _GPU_OPTIONS:
            own = gpus[task * shape.gpus_per_task :][: shape.gpus_per_task] if shape.gpus_per_task else gpus
            for name in _GPU_LISTS:
                if len(devices := _items(found.get(name))) == self._job_gpus:
                    found[name] = ",".join(devices[position] for position in own)
            found |= {"SLURM_STEP_GPUS": found.get("MOORAGE_GPUS", ""), "SLURM_GPUS_ON_NODE": str(len(gpus))}
        return found

    def _wait(self) -> int:
        highest, stop_with = 0, signal.SIGTERM
        stop_at = time.monotonic() + (self._time_limit or math.inf)
        # The job's supervisor, and a terminal, signal the tasks themselves.
        direct_senders = (0, int(os.environ.get(environment.SUPERVISOR_VARIABLE, 0)))
        while self._running:
            received = signal.sigtimedwait(_AWAITED, min(max(0, stop_at - time.monotonic()), _DAY_SECONDS))
            if received and received.si_signo in _FORWARDED and received.si_pid not in direct_senders:
                self._signal_tasks(received.si_signo)
            if status := self._reap():
                highest = max(highest, status)
                if self._given.get("kill-on-bad-exit", "0") != "0" and stop_with == signal.SIGTERM:
                    stop_at = 0
            if time.monotonic() >= stop_at:
                self._signal_tasks(stop_with)
                stop_at, stop_with = time.monotonic() + KILL_WAIT_SECONDS, signal.SIGKILL
        return highest

    def _reap(self) -> int:
        """The highest status of the tasks that have ended since the last call."""
        highest = 0
        while self._running and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            # After `exec srun`, the script's background processes are children too.
            task = self._running.pop(ended[0], None)
            if task is not None and (code := os.waitstatus_to_exitcode(ended[1])):
                cause = f"Exited with exit code {code}" if code > 0 else signal.strsignal(-code)
                print_notice(f"error: {allocation.host_name()}: task {task}: {cause}")
                highest = max(highest, code if code > 0 else 128 - code)
        return highest

    def _signal_tasks(self, number: int) -> None:
        for pid in self._running:
            os.kill(pid, number)


def _items(text: str | None) -> list[str]:
    return text.split(",") if text else []
