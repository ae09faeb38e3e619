"""The value of a node's free capacity to the tasks that are expected, in GPUs. It has three parts.

1. For each expected kind of task that fits, the GPU capacity that one such task could use: the complement of the
   fragmentation of Weng et al., "Beware of Fragmentation" (USENIX ATC 2023).
2. The GPUs that tasks of that kind alone could fill before cores, memory or devices ran out. This sees a node
   running short of cores long before the last task fails to fit.
3. The value of each partly used GPU at the prices of shares (`prices`).

A kind weighs its frequency divided by the capacity that the whole cluster has for it, so scarce capacity counts more.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from moorage.engine.placement.fragmentation.prices import Floats, remainder_value
from moorage.model.quantity import UNIT

Table = NDArray[np.float32]
Integers = NDArray[np.intp]

_ONE_TASK, _FILLING, _PRICES = 0.85, 0.15, 10.0
_UNTOUCHED = 0.25
"""An idle GPU can serve any task, also one of a kind that has not come yet."""
_SHARE_EMPHASIS = 6
"""Only shares can use what is left of a GPU, so their view of a node counts for more than their number."""
_PRICES_TRUSTED_AT = 200
"""Prices describe long runs. They fade out with fewer shares seen, or fewer idle GPUs, than this."""
_SUPPLY_FLOOR = 10
_ROUNDING = 1e-4
_PLENTY = 1e9


class Kind(Struct, frozen=True):
    """Tasks that are expected."""

    count: int
    gpu: int
    needs: tuple[int, ...]
    """The amounts of the other resource types."""


class State(Struct, frozen=True, gc=False):
    """All that matters about a node. Equal nodes in equal use have one state."""

    gpus: tuple[int, ...]
    """What is left of each GPU, least first."""
    free: tuple[int, ...]
    node_class: int
    """Which row of the table of allowed kinds applies."""
    rank: float


def whole_gpus(amount: int) -> int:
    return max(1, amount // UNIT)


class NodeValue:
    """The value of a growing list of states under one forecast, and what a placement would take from each."""

    def __init__(
        self, kinds: Sequence[Kind], states: Sequence[State], nodes: Sequence[int], allowed: Table, shares: Counter[int]
    ) -> None:
        """`nodes` says how many nodes are in each state, and `allowed` which kinds may run where."""
        gpu = np.array([kind.gpu for kind in kinds])
        needs = np.array([kind.needs for kind in kinds], float).T
        self._kinds = len(kinds)
        self._filling = (_FILLING * gpu / UNIT).astype(np.float32)
        self._devices = np.array([whole_gpus(kind.gpu) for kind in kinds], np.float32)
        self._per_unit = (1 / np.maximum(needs, 1)).astype(np.float32)
        self._unneeded = np.where(needs > 0, _ROUNDING, _PLENTY).astype(np.float32)
        # For each remainder of one GPU: how many tasks of each kind it holds, and how much of it each kind can use.
        remainder = np.arange(UNIT + 1)[:, None]
        holds = remainder // np.minimum(gpu, UNIT)
        self._usable_of = np.hstack([holds, (holds > 0) * remainder * _ONE_TASK / UNIT]).astype(np.float32)

        self.size = 0
        self._gpus: Integers = np.zeros((0, 1), np.intp)
        self._free: Floats = np.zeros((0, len(needs)))
        self._node_classes: Integers = np.zeros(0, np.intp)
        self._usable: Table = np.zeros((0, 2 * len(kinds)), np.float32)
        self._value: Table = np.zeros(0, np.float32)
        self._ranks: Floats = np.zeros(0)
        self._append(states)

        uses = self._uses(self._free[: self.size], self._usable[: self.size])
        counts = np.array(nodes)[:, None]
        supply = (uses * allowed[self._node_classes[: self.size]] * counts).sum(axis=0)
        weights = np.array([kind.count for kind in kinds]) * np.where(gpu < UNIT, _SHARE_EMPHASIS, 1)
        weights = weights / (supply + _SUPPLY_FLOOR)
        self._weights = (allowed * weights / weights.sum()).astype(np.float32)
        self._evaluate(slice(0, self.size))
        self._premium = _premium(shares, idle_gpus=int(((self._gpus[: self.size] == UNIT) * counts).sum()))

    def extend(self, states: Sequence[State]) -> None:
        self._evaluate(self._append(states))

    def losses(self, states: Integers, gpu: int, needs: Floats) -> tuple[Floats, Integers]:
        """For each of these states: the value that a task takes, infinite if it cannot fit, and for a share
        what is left of the GPU that it should go to. Among equal losses the fuller node's is slightly lower.
        """
        gpus, left = self._gpus[states], self._free[states] - needs
        fits = ((left >= 0) | (needs == 0)).all(axis=1)
        losses = np.full(gpus.shape, np.inf)
        if 0 < gpu < UNIT:
            options = (gpus >= gpu) & fits[:, None]
            options[:, 1:] &= gpus[:, 1:] != gpus[:, :-1]
            rows, columns = options.nonzero()
            before = gpus[rows, columns]
            taken = self._usable_of[before] - self._usable_of[before - gpu]
            premium = self._premium[before] - self._premium[before - gpu]
        else:
            devices = gpu // UNIT
            rows, columns = (fits & ((gpus == UNIT).sum(axis=1) >= devices)).nonzero()[0], 0
            taken, premium = self._usable_of[UNIT] * devices, 0
        if len(rows):
            fitting = states[rows]
            uses = self._uses(left[rows], self._usable[fitting] - taken)
            after = (uses * self._weights[self._node_classes[fitting]]).sum(axis=1)
            losses[rows, columns] = np.rint((self._value[fitting] - after + premium) / _ROUNDING)
        best = np.arange(len(gpus)), losses.argmin(axis=1)
        return losses[best] + self._ranks[states], gpus[best]

    def _uses(self, free: Floats, usable: Table) -> Table:
        """The first two parts of the value, by state and kind."""
        tasks = np.floor(usable[:, : self._kinds] / self._devices)
        for amounts, per_unit, unneeded in zip(free.T.astype(np.float32), self._per_unit, self._unneeded, strict=True):
            np.minimum(tasks, amounts[:, None] * per_unit + unneeded, out=tasks)
        uses: Table = tasks * self._filling
        uses += usable[:, self._kinds :]
        uses *= tasks >= 1
        return uses

    def _evaluate(self, span: slice) -> None:
        uses = self._uses(self._free[span], self._usable[span])
        self._value[span] = (uses * self._weights[self._node_classes[span]]).sum(axis=1)

    def _append(self, states: Sequence[State]) -> slice:
        span = slice(self.size, self.size + len(states))
        if span.stop > len(self._ranks):
            for name in "_gpus", "_free", "_node_classes", "_usable", "_value", "_ranks":
                column = getattr(self, name)
                setattr(self, name, np.concatenate([column, np.zeros((span.stop, *column.shape[1:]), column.dtype)]))
        width = max(len(state.gpus) for state in states)
        if width > self._gpus.shape[1]:
            self._gpus = np.pad(self._gpus, ((0, 0), (0, width - self._gpus.shape[1])))
        for row, state in enumerate(states, self.size):
            self._gpus[row, : len(state.gpus)] = state.gpus
            self._free[row] = state.free
            self._node_classes[row] = state.node_class
            self._ranks[row] = max(state.rank, -1) / 2
            self._usable[row] = self._usable_of[self._gpus[row, : len(state.gpus)]].sum(axis=0)
        self.size = span.stop
        return span


def _premium(shares: Counter[int], idle_gpus: int) -> Floats:
    """The third part of the value: for each remainder of a GPU, its value less its size."""
    premium = np.zeros(UNIT + 1)
    if shares:
        trust = min(shares.total(), idle_gpus, _PRICES_TRUSTED_AT) / _PRICES_TRUSTED_AT
        premium += _PRICES * trust * (remainder_value(shares) - np.linspace(0, 1, UNIT + 1))
    premium[UNIT] += _UNTOUCHED
    return premium
