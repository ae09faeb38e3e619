import asyncio
import time

from moorage.engine.engine import Engine
from moorage.model.codec import event_from
from moorage.model.decisions import Drop, Place
from moorage.runtime.loop import SLICE_BUDGET, Runtime


def run(scenario):
    async def with_runtime():
        runtime, decided = Runtime(Engine()), []
        runtime.listeners.append(lambda _, decisions: decided.extend(decisions))
        scheduling = asyncio.create_task(runtime.run())
        runtime.apply(event_from({"type": "node", "at": runtime.now(), "id": "node1", "capacity": {"vcore": 10_000}}))
        await scenario(runtime, lambda kind: sum(isinstance(decision, kind) for decision in decided))
        scheduling.cancel()

    asyncio.run(with_runtime())


def submit(runtime, vcore=1, count=1, **fields):
    tasks = [{"resources": {"vcore": vcore}, "count": count}]
    line = {"type": "job", "at": runtime.now(), "id": "job1", "tags": {"namespace": "a"}, "tasks": tasks}
    runtime.apply(event_from(line | fields))


def test_the_loop_gets_a_turn_between_the_slices_of_a_burst():
    async def scenario(runtime, count):
        submit(runtime, count=4 * SLICE_BUDGET)
        while (before := count(Place)) < 4 * SLICE_BUDGET:
            await asyncio.sleep(0)
            assert count(Place) - before <= SLICE_BUDGET

    run(scenario)


def test_nothing_is_chosen_while_paused():
    async def scenario(runtime, count):
        runtime.pause()
        submit(runtime)
        await asyncio.sleep(0.01)
        assert count(Place) == 0
        runtime.resume()
        while not count(Place):
            await asyncio.sleep(0)

    run(scenario)


def test_a_timer_wakes_it_without_any_event():
    async def scenario(runtime, count):
        began = time.time()
        submit(runtime, vcore=20_000, patience=0.05)
        while not count(Drop):
            await asyncio.sleep(0.005)
        assert runtime.engine.now >= began + 0.05

    run(scenario)
