"""The longest that the engine holds its caller's loop with 100,000 unlike tasks waiting, in CPU milliseconds.

    python -m benchmarks.slices [TRAIT+TRAIT...]

The garbage collector is off, so that only the engine's own steps are timed.
"""

import gc
import random
import sys
import time

from benchmarks.support.mixes import mix
from moorage.engine.engine import Engine
from moorage.model.codec import event_from
from moorage.model.decisions import Place, Preempt
from moorage.model.events import Configure, End, Requeue, Slice
from moorage.runtime.loop import SLICE_BUDGET

MIXES = ("limits", "user-fair+limits+priorities+guarantees", "responsive+queues+user-limits", "gangs+launcher+racks")


class TimedEngine:
    def __init__(self):
        self.engine, self.running, self.longest = Engine(), {}, 0

    def apply(self, event):
        started = time.process_time()
        decisions = self.engine.apply(event)
        self.longest = max(self.longest, time.process_time() - started)
        for decision in decisions:
            if isinstance(decision, Place):
                self.running[decision.task] = decision.job
            elif isinstance(decision, Preempt):
                self.apply(Requeue(at=event.at, job=self.running.pop(decision.task), task=decision.task))

    def settle(self, at):
        self.apply(Slice(at=at, budget=SLICE_BUDGET))
        while (due := self.engine.next_wakeup()) is not None and due <= at:
            self.apply(Slice(at=at, budget=SLICE_BUDGET))

    def report(self, what):
        print(f"{what} {self.longest * 1000:.0f}", end="; ", flush=True)
        self.longest = 0


def measure(traits):
    timed = TimedEngine()
    print(f"{traits}: ", end="")
    for event in map(event_from, mix(traits)(random.Random(1), 50)):
        timed.apply(event)
    timed.settle(100)
    timed.report("arrival")
    timed.settle(200)
    timed.report("timers")
    for at in range(201, 400):
        task = next(iter(timed.running))
        timed.apply(End(at=at, job=timed.running.pop(task), task=task))
        timed.settle(at)
    timed.report("ends")
    timed.apply(event_from({"at": 400, "type": "node", "id": "new", "capacity": {"vcore": 64, "memory": "512Gi"}}))
    timed.settle(400)
    timed.report("a new node")
    limits = '"limits": [{"limit": "each", "users": ["*"], "maxapplications": 50}], "name": "root"'
    timed.apply(Configure(at=500, yaml=timed.engine.policy.text.replace('"name": "root"', limits)))
    timed.settle(500)
    timed.report("a reload that gives every job a new limit")
    timed.settle(200_000)
    timed.report("two days on")
    print()


if __name__ == "__main__":
    gc.disable()
    for name in sys.argv[1:] or MIXES:
        measure(name)
