"""Time and peak memory of `moorage simulate`, whole process.

    python -m benchmarks.simulator [TRACE ...] [--against OTHER/bin/moorage]

Without traces, it runs made-up input of each format at two sizes.
"""

import argparse
import json
import random
import shlex
import tempfile
from datetime import datetime, timedelta
from pathlib import Path

from benchmarks.support.command import measure


def jobs(count):
    """Number, submit time, run time and cores, at about 80% load on 256 cores."""
    rng, now = random.Random(1), 0
    for number in range(count):
        now += round(rng.expovariate(1 / 55))
        yield number, now, rng.randint(1, 3600), rng.choice([1, 2, 4, 8, 16])


def date(seconds):
    return (datetime(2025, 1, 1) + timedelta(seconds=seconds)).isoformat()


def swf(count):
    yield "; MaxProcs: 256"
    for number, at, run, cores in jobs(count):
        yield f"{number} {at} -1 {run} {cores} -1 -1 {cores} 3600 -1 1 {number % 50} 1 -1 {number % 4} -1 -1 -1"


def csv(count):
    yield "id,submit,duration,queue,cpus"
    for number, at, run, cores in jobs(count):
        yield f"{number},{date(at)},{run},team{number % 4},{cores}"


def sacct(count):
    yield "JobID|JobName|Account|Submit|ElapsedRaw|AllocTRES"
    for number, at, run, cores in jobs(count):
        yield f"{number}|a|b|team{number % 4}|{date(at)}|{run}|cpu={cores},mem={cores}G,node=1"


def burst(count):
    for number in range(count // 10):
        yield json.dumps({"at": 0, "type": "node", "id": f"n{number}", "capacity": {"vcore": 10}})
    for number in range(count // 500):
        tasks = [{"count": 500, "resources": {"vcore": 1}, "duration": 60}]
        yield json.dumps({"at": 0, "type": "job", "id": f"j{number}", "queue": f"team{number % 4}", "tasks": tasks})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", nargs="*", type=Path)
    parser.add_argument("--against", type=shlex.split, help="another build's command, to time on the traces too")
    args = parser.parse_args()
    for trace in args.traces:
        print(f"{trace.name}  {measure('simulate', trace)}")
        if args.against:
            print(f"{'the other build':{len(trace.name)}}  {measure('simulate', trace, command=args.against)}")
    if not args.traces:
        time_each_format()


def time_each_format():
    with tempfile.TemporaryDirectory() as directory:
        trace = Path(directory, "trace")
        for write, small in ((swf, 5_000), (csv, 5_000), (sacct, 5_000), (burst, 100_000)):
            for tasks in (small, 10 * small):
                with trace.open("w") as file:
                    file.writelines(line + "\n" for line in write(tasks))
                cost = measure("simulate", trace, "--decisions", Path(directory, "log"))
                print(f"{write.__name__:6}{tasks:>10,} tasks  {cost}")


if __name__ == "__main__":
    main()
