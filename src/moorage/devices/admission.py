"""Orders in which a kubelet admits all of several pods. It gives each the lowest NUMA nodes that are free by then."""

from collections.abc import Iterator, Sequence

from moorage.devices.machine import Machine
from moorage.devices.usage import Grant, Request, Usage

MAX_STEPS = 2000

Pending = tuple[Request, Grant]
"""A pod that the kubelet does not have yet, with what was predicted for it."""


def admissions(machine: Machine, usage: Usage, pods: Sequence[Pending]) -> Iterator[list[Grant]]:
    """For each order that admits all of `pods`, their grants. The order of the old predictions is tried first."""
    order = sorted(range(len(pods)), key=lambda index: (pods[index][1].numa, -pods[index][1].load.bit_count()))
    stack: list[tuple[Usage, dict[int, Grant]]] = [(usage, {})]
    visited = set()
    for _ in range(MAX_STEPS + len(pods)):
        if not stack:
            return
        used, granted = stack.pop()
        if len(granted) == len(pods):
            yield [granted[index] for index in range(len(pods))]
        # Of equal requests, only the first is tried.
        candidates = {pods[index][0]: index for index in reversed(order) if index not in granted}
        for index in sorted(candidates.values(), key=order.index, reverse=True):
            grant = machine.choose_again(used, *pods[index])
            if grant and (state := (used + grant.load, frozenset((*granted, index)))) not in visited:
                visited.add(state)
                stack.append((state[0], granted | {index: grant}))
