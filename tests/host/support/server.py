"""A real server on a state folder of its own, and the means to watch it."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import psutil

from moorage.host.client.client import Client
from tests.support import MOORAGE, eventually, moorage

PATIENCE = 60


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def shell(line):
    return ["sh", "-c", line]


def pid_in(file):
    return int(eventually(lambda: file.exists() and file.read_text().strip()))


def gpu_uuid(number):
    """Servers lock GPUs by UUID across the machine, so test processes that run side by side each have their own."""
    return f"GPU-{os.getpid()}-{number}"


def describe_machine(file, cpus, gpus=0):
    """An hwloc file of two sockets, which share the CPUs and the 80 GB GPUs evenly."""

    def socket(number):
        threads = range(number * cpus // 2, (number + 1) * cpus // 2)
        mask = f"{sum(1 << cpu for cpu in threads):016x}"
        sets = f'cpuset="0x{mask[:8]},0x{mask[8:]}" nodeset="0x{1 << number:x}"'
        parts = [f'<object type="NUMANode" os_index="{number}" {sets} local_memory="{2**36}"/>']
        parts += [f'<object type="PU" os_index="{cpu}"/>' for cpu in threads]
        parts += [
            f'<object type="PCIDev" pci_busid="0000:{gpu + 1:02x}:00.0" pci_type="0302 [10de:20b2]">'
            f'<object type="OSDev"><info name="NVIDIAUUID" value="{gpu_uuid(gpu)}"/>'
            f'<info name="CUDAGlobalMemorySize" value="{80 * 10**9 // 1024}"/></object></object>'
            for gpu in range(number * gpus // 2, (number + 1) * gpus // 2)
        ]
        return f'<object type="Package" os_index="{number}" {sets}>{"".join(parts)}</object>'

    file.write_text(f'<topology version="2.0"><object type="Machine">{socket(0)}{socket(1)}</object></topology>')
    return file


class Server:
    def __init__(self, folder):
        self.folder = folder
        self.state = folder / "state"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("MOORAGE_")}
        self.env["MOORAGE_STATE_DIR"] = str(self.state)
        self.client = Client(self.state, start_server=False)
        self.prefix = []
        self.options = []
        self.process = None
        self._families = []

    def start(self, *options, cpus=None, gpus=0, config=None):
        """Start it, by default with the options of the last time."""
        if cpus:
            options += ("--topology", describe_machine(self.folder / "machine.xml", cpus, gpus))
        if config:
            (self.folder / "queues.yaml").write_text(config)
            options += ("--config", self.folder / "queues.yaml")
        self.options = options or self.options
        words = [*self.prefix, *MOORAGE, "serve", "--listen", "127.0.0.1:0", "--grace", 1, *self.options]
        with (self.folder / "errors").open("a") as errors:
            self.process = subprocess.Popen(
                list(map(str, words)), env=self.env, stdout=subprocess.PIPE, stderr=errors, text=True
            )
        line = self.process.stdout.readline()
        assert line.startswith("Serving "), self.errors()
        self.url = line.split()[1]
        self.process.stdout.readline()
        return self

    def report_gpus(self, users=(), *, count=8, **facts):
        """Have a fake NVML answer. A user is a process id, a GPU and perhaps its bytes there."""
        if not (self.folder / "pynvml.py").exists():
            shutil.copy(Path(__file__).with_name("fake_nvml.py"), self.folder / "pynvml.py")
        self.env["PYTHONPATH"] = str(self.folder)
        defaults = {"prefix": gpu_uuid(""), "buses": list(range(1, 9)), "broken": [], "bad_links": [], "mps_users": []}
        facts = defaults | {"count": count, "users": [(*user, 2**32)[:3] for user in users]} | facts
        (self.folder / "next.json").write_text(json.dumps(facts))
        (self.folder / "next.json").replace(self.folder / "gpus.json")

    def stop(self, number=signal.SIGTERM):
        """Only the server. Its fork server is remembered, so that `close` can end what is left."""
        self._families += psutil.Process(self.process.pid).children()
        self.process.send_signal(number)
        status = self.process.wait(PATIENCE)
        self.process.stdout.close()
        return status

    def kill(self):
        self.stop(signal.SIGKILL)

    def restart(self):
        self.kill()
        self.start()

    def kill_everything(self):
        """As a power cut would: nobody gets to react."""
        if self.process and self.process.poll() is None:
            self.kill()
        doomed = []
        for fork_server in self._families:
            with suppress(psutil.NoSuchProcess):
                doomed += [fork_server, *fork_server.children(recursive=True)]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in doomed:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
        eventually(lambda: not any(is_alive(process.pid) for process in doomed))

    def close(self):
        self.kill_everything()
        assert "Traceback" not in self.errors()

    def errors(self):
        file = self.folder / "errors"
        return file.read_text() if file.exists() else ""

    def in_database(self, statement, *values):
        with closing(sqlite3.connect(self.state / "jobs.sqlite")) as database, database:
            return database.execute(statement, values).fetchall()

    def cli(self, *words, **options):
        return moorage(*words, **{"env": self.env, "cwd": self.folder} | options)

    def spawn(self, *words, **options):
        return subprocess.Popen([*MOORAGE, *map(str, words)], env=self.env, cwd=self.folder, **options)

    def submit(self, line, **options):
        return self.client.submit(shell(line), folder=self.folder, **options).id

    def hold(self, gate, status=0, **options):
        """A job that runs until `open(gate)`."""
        path = self.folder / gate
        if not path.exists():
            os.mkfifo(path)
        return self.submit(f"read _ < {gate}; exit {status}", **options)

    def open(self, gate):
        (self.folder / gate).write_text("\n")

    def job(self, job):
        return self.client.job(job).job

    def until(self, job, state):
        eventually(lambda: self.job(job).state == state)

    def output(self, job, **which):
        self.client.wait(job)
        return self.log(job, **which)

    def log(self, job, **which):
        return b"".join(self.client.logs(job, **which)).decode()

    def clear(self):
        """Leave the machine empty for the next test."""
        for job in self.client.jobs().jobs:
            if not job.ended:
                self.client.cancel(job.id)
                self.client.wait(job.id)


class Mounts:
    """A private mount namespace, so that a test's users, disks and /run leave no trace on the machine."""

    def __init__(self, *commands):
        script = " && ".join([*commands, "echo ready", "exec cat"])
        self._holder = subprocess.Popen(
            ["unshare", "--mount", *shell(script)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        assert self._holder.stdout.readline() == "ready\n"
        self.prefix = ["nsenter", "--mount", "--target", str(self._holder.pid)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._holder.communicate()

    def seen_from_outside(self, path):
        return Path(f"/proc/{self._holder.pid}/root{path}")


def can_unshare(*options):
    return os.geteuid() == 0 and subprocess.run(["unshare", *options, "true"]).returncode == 0
