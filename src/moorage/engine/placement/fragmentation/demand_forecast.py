"""The tasks that have arrived lately, as a forecast of those to come."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import lru_cache
from math import log2

from moorage.engine.state.shapes import Shape
from moorage.model.quantity import UNIT
from moorage.model.topology import is_gpu

HALF_LIFE_TASKS = 20_000
MAX_SHAPES = 2048
COMMON_KINDS = 40
RARE_KINDS = 40
_STEPS_PER_DOUBLING = 8


@lru_cache(maxsize=MAX_SHAPES)
def gpu_demand(shape: Shape) -> tuple[str | None, int]:
    """The kind of GPU that a shape asks for, and how much."""
    return next(((name, amount) for name, amount in shape.resources.items() if is_gpu(name)), (None, 0))


class DemandForecast:
    def __init__(self) -> None:
        self.counts: Counter[Shape] = Counter()
        """Decayed arrivals of the shapes that use GPUs."""
        self.arrivals = 0
        self.has_shares = False
        self._since_halving = 0

    def observe(self, shape: Shape, count: int) -> None:
        _, gpu = gpu_demand(shape)
        if shape.required_node or not (count and gpu):
            return
        self.has_shares |= gpu < UNIT
        self.arrivals += count
        self._since_halving += count
        if self._since_halving > HALF_LIFE_TASKS or len(self.counts) >= MAX_SHAPES:
            common = self.counts.most_common(MAX_SHAPES // 2)
            self.counts = Counter({known: times // 2 for known, times in common if times > 1})
            self._since_halving = 0
        self.counts[shape] += min(count, HALF_LIFE_TASKS)

    def shares(self) -> Counter[int]:
        """The counts of fractional GPU requests, by size."""
        shares: Counter[int] = Counter()
        for shape, count in self.counts.items():
            if (size := gpu_demand(shape)[1]) < UNIT:
                shares[size] += count
        return shares

    def kinds(self) -> list[tuple[Shape, int]]:
        """A few shapes that stand for all: the common ones nearly as they are, the rest by what they ask of GPUs."""
        alike = _merge(self.counts.most_common(), _nearly)
        return alike[:COMMON_KINDS] + _merge(alike[COMMON_KINDS:], _roughly)[:RARE_KINDS]


def _merge(shapes: list[tuple[Shape, int]], key: Callable[[Shape], Hashable]) -> list[tuple[Shape, int]]:
    """Shapes with equal keys count as the first of them."""
    leaders: dict[Hashable, Shape] = {}
    counts: Counter[Shape] = Counter()
    for shape, count in shapes:
        counts[leaders.setdefault(key(shape), shape)] += count
    return counts.most_common()


def _roughly(shape: Shape) -> Hashable:
    return shape.filter, gpu_demand(shape)


def _nearly(shape: Shape) -> Hashable:
    return _roughly(shape), *((name, round(_STEPS_PER_DOUBLING * log2(n))) for name, n in shape.resources.items())
