"""The fault simulator: failed starts, slow victims, stray events, node loss, reloads and restarts.

    python -m tests.engine.faults --seed 1 --events 10000000 --jobs 2
    python -m tests.engine.faults --month

It plays short episodes, each on its own random cluster, and a failure says how to repeat its episode. It checks

- each placement that the engine chooses against its node, devices and quotas (`audit.placement`);
- after every event and every slice, the accounting of each task, job, node, device and quota (`audit.quick_recount`);
- at one in N of those times, and after a restart and after healing, also the engine's own recount (`Engine.check`);
- at one in 5 N instants if scheduling is then at rest, and after healing, every explanation (`explanation_oracle`);
- after healing, that only infeasible work waits, and that nothing is left once that is cancelled.
"""

import argparse
import gc
import signal
import sys
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from itertools import count, islice
from time import monotonic

from moorage.engine.pending.classes import PendingClass
from moorage.engine.state.jobs import Gang, Job, Task
from moorage.engine.state.node import Node
from moorage.engine.state.queues import Queue
from moorage.engine.state.quota import Quota
from moorage.engine.state.reservation import Reservation
from tests.engine.support.fault_world import FaultWorld

EPISODE = 200
DAY = 24 * 3600
EPISODES_AHEAD = 8
SECONDS_TO_HANG = 120


def run_episode(seed, check_every=1):
    """One episode. Returns how many events it had."""
    try:
        world = FaultWorld(seed, check_every)
        world.play(EPISODE)
        world.heal()
    except Exception as error:
        error.add_note(f"Repeat this with: python -m tests.engine.faults --seed {seed} --events 1 --check-every 1")
        raise
    return world.events


def run_episode_with_timeout(seed, check_every):
    """An episode that fails if it hangs. It needs the process to itself."""

    def give_up(*_):
        raise TimeoutError(f"the episode has taken {SECONDS_TO_HANG} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(SECONDS_TO_HANG)
    try:
        return run_episode(seed, check_every)
    finally:
        signal.alarm(0)


def run_episodes(first_seed, events, check_every, jobs):
    """Play episodes until those that passed have had so many events, or 20 have failed. Returns the seeds of those."""
    seeds, played, failed, began = count(first_seed), 0, [], monotonic()
    # An episode leaves little garbage, so the collector may come seldom.
    with ProcessPoolExecutor(jobs, initializer=gc.set_threshold, initargs=(200_000,)) as pool:
        episodes = ((seed, pool.submit(run_episode_with_timeout, seed, check_every)) for seed in seeds)
        ahead = deque(islice(episodes, min(events, EPISODES_AHEAD * jobs)))
        while played < events and len(failed) < min(events, 20):
            seed, episode = ahead.popleft()
            try:
                played += episode.result()
            except Exception as error:
                print(error.__cause__ or repr(error), file=sys.stderr)
                failed.append(seed)
            ahead.append(next(episodes))
            rate = played / (monotonic() - began)
            summary = f"{played:,} events, {rate:,.0f} a second, seeds {first_seed} to {seed}: {len(failed)} failed"
            print(summary, end="\r", file=sys.stderr)
        pool.shutdown(cancel_futures=True)
    print(summary, *failed)
    return failed


def churn(days, measure, seed=0):
    """Yield the events so far, and the memory in use, after each day of one episode without a restart."""
    world = FaultWorld(seed, check_every=1000, is_steady=True)
    for day in range(1, days + 1):
        while world.now < day * DAY:
            world.play(10)
        gc.collect()
        yield world.events, measure()


def records_alive():
    return sum(
        type(each) in (Job, Task, Gang, PendingClass, Reservation, Quota, Queue, Node) for each in gc.get_objects()
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="that of the first episode")
    parser.add_argument("--events", type=int, default=100_000)
    parser.add_argument("--check-every", type=int, default=50, metavar="N", help="see above; 50 unless given")
    parser.add_argument("--jobs", type=int, default=1, help="processes to spread the episodes over")
    parser.add_argument("--month", action="store_true", help="show the memory in use over 30 days of churn instead")
    options = parser.parse_args()
    if options.month:
        for day, (events, blocks) in enumerate(churn(30, sys.getallocatedblocks, options.seed), 1):
            print(f"day {day:2}: {events:9,} events, {blocks:9,} blocks of memory", flush=True)
    elif run_episodes(options.seed, options.events, options.check_every, options.jobs):
        sys.exit(1)


if __name__ == "__main__":
    main()
