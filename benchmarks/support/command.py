"""Runs `moorage` as a process and times it. The variable MOORAGE names another build's command."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.support.events import write_events

MOORAGE = shlex.split(os.environ.get("MOORAGE", "")) or [sys.executable, "-m", "moorage"]
YUNIKORN = json.loads(Path(__file__).with_name("yunikorn_times.json").read_text())


class Failed(Exception):
    """The command ended with an error, or ran out of time."""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mib: int
    """A child's peak starts from its parent's size, so this counts only while the caller is small."""

    def __str__(self):
        return f"{self.seconds:6.2f} s ({self.cpu_seconds:6.2f} CPU) {self.peak_mib:5} MiB"


def measure(*words, command=MOORAGE, timeout=600, stdout=subprocess.DEVNULL):
    started = time.perf_counter()
    process = subprocess.Popen([*command, *map(str, words)], stdout=stdout)
    deadline = threading.Timer(timeout, process.kill)
    deadline.start()
    try:
        _, status, usage = os.wait4(process.pid, 0)
    finally:
        deadline.cancel()
    seconds = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if status:
        raise Failed(f"no answer in {timeout} s" if seconds >= timeout else f"exit {process.returncode}")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss // 1024)


def simulate(events, **options):
    """The decisions, and the wall seconds of the whole process."""
    with tempfile.TemporaryDirectory() as directory:
        workload, log = Path(directory, "workload.jsonl"), Path(directory, "decisions.jsonl")
        with workload.open("w") as file:
            write_events(events, file)
        cost = measure("simulate", workload, "--decisions", log, **options)
        with log.open() as lines:
            return list(map(json.loads, lines)), cost.seconds


def machine_slowness():
    """How much longer a fixed piece of work takes here than on the machine where YuniKorn was timed."""
    times = []
    for _ in range(7):
        started = time.perf_counter()
        table = {n: n * 7919 % 10007 for n in range(300_000)}
        sorted(table, key=table.__getitem__)
        times.append(time.perf_counter() - started)
    return min(times) / YUNIKORN["calibration_seconds"]
