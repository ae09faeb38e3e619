from math import inf
from random import Random

from moorage.engine.state.timers import Timers


class Timer:
    checks = 0

    def __init__(self):
        self.current = True

    def is_current(self):
        Timer.checks += 1
        return self.current


def test_timers_fire_in_order_while_those_that_are_not_current_are_swept_out_in_small_steps():
    generator, timers, current, most_checks = Random(1), Timers(), {}, 0
    for number in range(30_000):
        current[key := (generator.randrange(500), number)] = Timer()
        Timer.checks = 0
        timers.add(key[0], current[key])
        most_checks = max(most_checks, Timer.checks)
        if len(current) > 600:
            current.pop(next(iter(current))).current = False
        if number % 50 == 49:
            assert timers.earliest <= (first := min(current))[0] == timers.next_due()
            assert timers.pop_due(first[0] - 1) is None and timers.pop_due(first[0]) is current.pop(first)
    assert most_checks < 50 and len(timers._heap) + len(timers._unswept) < 3000
    assert [timers.pop_due(500) for _ in current] == [timer for _, timer in sorted(current.items())]
    assert timers.next_due() == inf
