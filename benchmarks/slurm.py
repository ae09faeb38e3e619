"""Slurm's commands with many jobs on record: first all finished, then as many more that wait.

python benchmarks/slurm.py [--jobs 10000]
"""

import argparse
import os
import resource
import statistics
import subprocess
import tempfile
from pathlib import Path

from host import MOORAGE, lengthen_history, seconds_for, serving

from moorage.host.client.client import Client

REPEATS = 11
COMMANDS = {
    "sbatch": ["sbatch", "--hold", "--wrap=true"],
    "squeue": ["squeue"],
    "squeue, as Nextflow calls it": ["squeue", "--noheader", "-o", "%i %t", "-t", "all"],
    "sacct of one job": ["sacct", "-j1"],
    "sacct of all": ["sacct"],
}


def cpu_seconds(server):
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) + sum(server.cpu_times()[:2])


def report_commands(heading, server):
    print(heading)
    for title, words in COMMANDS.items():
        before = cpu_seconds(server)
        median = statistics.median(seconds_for(*words) for _ in range(REPEATS))
        cpu = (cpu_seconds(server) - before) / REPEATS
        print(f"  {title}: median {median * 1000:.0f} ms; CPU of the command and the server {cpu * 1000:.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    jobs = parser.parse_args().jobs
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        state = Path(folder, "state")
        os.environ |= {"MOORAGE_STATE_DIR": str(state), "PATH": f"{folder}/bin:{os.environ['PATH']}"}
        for name in "MOORAGE_SERVER", "MOORAGE_CONTEXT":
            os.environ.pop(name, None)
        subprocess.run([MOORAGE, "slurm", "--install", "bin"], check=True, stderr=subprocess.DEVNULL)
        with serving():
            seconds_for("sbatch", "--wait", "--wrap=true")
        lengthen_history(state, jobs)
        with serving() as server:
            report_commands(f"{jobs:,} jobs that have just finished", server)
            client = Client()
            for _ in range(jobs):
                client.submit(["/bin/true"], hold=True, env={})
            report_commands(f"and {jobs:,} that wait", server)


if __name__ == "__main__":
    main()
