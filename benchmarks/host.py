"""One machine: the cost of a run, of many small jobs, of a long history and of doing nothing.

python benchmarks/host.py [--jobs 1000] [--on-record 100000]
"""

import argparse
import os
import shutil
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

from moorage.host.client.client import Client

MOORAGE = Path(sys.executable).with_name("moorage")
IDLE_SECONDS = 10


def seconds_for(*words):
    began = time.perf_counter()
    subprocess.run(words, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return time.perf_counter() - began


def report_command(title, *words):
    times = [seconds_for(MOORAGE, *words) * 1000 for _ in range(11)]
    print(f"{title}: median {statistics.median(times):.0f} ms, best {min(times):.0f} ms")


@contextmanager
def serving():
    with subprocess.Popen([MOORAGE, "serve", "--listen", "127.0.0.1:0"], stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        try:
            yield psutil.Process(server.pid)
        finally:
            server.terminate()


def report_idle(server):
    processes = [server, *server.children()]
    time.sleep(1)
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(IDLE_SECONDS)
    used = sum(sum(process.cpu_times()[:2]) for process in processes) - before
    resident = sum(process.memory_info().rss for process in processes) / 2**20
    print(f"idle server and fork server: {resident:.0f} MiB resident, {used * 1000:.0f} ms of CPU in {IDLE_SECONDS} s")


def report_rate(title, jobs, act):
    began = time.perf_counter()
    act()
    print(f"{title}: {jobs / (time.perf_counter() - began):.0f} a second")


def drain_array(jobs):
    job = subprocess.check_output([MOORAGE, "submit", "--count", str(jobs), "true"], text=True)
    subprocess.run([MOORAGE, "wait", job.strip()], check=True)


def drain_single_jobs(jobs):
    client = Client()
    for job in [client.submit(["true"]) for _ in range(jobs)]:
        assert client.wait(job.id).state == "completed"


def report_task_spooler(folder, jobs):
    """It has no arrays and keeps nothing on disk, so each job is one call of its C client."""
    if not shutil.which("tsp"):
        return print("task-spooler: not installed")
    env = os.environ | {"TS_SOCKET": f"{folder}/tsp", "TMPDIR": folder, "TS_SLOTS": str(len(os.sched_getaffinity(0)))}
    loop = f"for _ in $(seq {jobs}); do tsp true; done; tsp -w"
    try:
        report_rate(
            f"task-spooler, {jobs:,} jobs",
            jobs,
            lambda: subprocess.run(["sh", "-c", loop], env=env, check=True, stdout=subprocess.DEVNULL),
        )
    finally:
        subprocess.run(["tsp", "-K"], env=env)


def report_log(mebibytes=512):
    began = time.perf_counter()
    client = Client()
    client.wait(client.submit(["head", "-c", f"{mebibytes}M", "/dev/zero"]).id)
    print(f"a task's output: {mebibytes / (time.perf_counter() - began):.0f} MiB a second into its log")


def report_launch_stall(tasks=100):
    """How long another caller waits while many tasks with a large environment start."""
    client, environment = Client(), {f"BIG{number}": "x" * 100_000 for number in range(15)}
    job, slowest = client.submit(["/bin/true"], env=environment, count=tasks, cpus=0.01).id, 0
    while True:
        began = time.perf_counter()
        running = client.jobs(limit=1).jobs[0]
        slowest = max(slowest, time.perf_counter() - began)
        if running.id != job or running.ended:
            return print(
                f"slowest answer while {tasks} tasks with 1.5 MB of environment start: {slowest * 1000:.0f} ms"
            )
        time.sleep(0.01)


def report_listing(jobs=10_000):
    began = time.perf_counter()
    listed = Client().jobs(limit=jobs).jobs
    print(f"Client.jobs, {len(listed):,} jobs: {(time.perf_counter() - began) * 1000:.0f} ms")


def lengthen_history(state, jobs):
    """Copy a real finished job, since running them all would take minutes."""
    with closing(sqlite3.connect(state / "jobs.sqlite")) as database, database:
        (last,) = database.execute("SELECT max(id) FROM jobs").fetchone()
        ids = [(id,) for id in range(last + 1, jobs + 1)]
        database.executemany(
            "INSERT INTO jobs SELECT ?1, ?1, user, queue, state, ended, json_set(CAST(entry AS TEXT), '$.job.id', ?1)"
            " FROM jobs WHERE id = 1",
            ids,
        )
        database.executemany("INSERT INTO commands SELECT ?, command FROM commands WHERE job = 1", ids)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--on-record", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        state = Path(folder, "state")
        os.environ["MOORAGE_STATE_DIR"] = str(state)
        os.environ.pop("MOORAGE_SERVER", None)
        with serving() as server:
            report_command("moorage run -- true", "run", "--", "true")
            report_idle(server)
            report_rate(f"array of {options.jobs:,} trivial tasks", options.jobs, lambda: drain_array(options.jobs))
            report_rate(f"{options.jobs:,} jobs from Python", options.jobs, lambda: drain_single_jobs(options.jobs))
            report_log()
            report_launch_stall()
        report_task_spooler(folder, options.jobs)
        lengthen_history(state, options.on_record)
        with serving():
            report_command(f"moorage jobs, {options.on_record:,} on record", "jobs")
            report_listing()
            report_command("moorage jobs --json", "jobs", "--json")
            report_command("moorage jobs --user (matching none)", "jobs", "--user", "nobody")
            print(f"moorage jobs --all: {seconds_for(MOORAGE, 'jobs', '--all') * 1000:.0f} ms")


if __name__ == "__main__":
    main()
