"""The value of a part of a GPU, given the sizes of the shares that are asked for.

Best fit values a remainder by its size. But a remainder that suits no common share has no value, and a
small share that can always fill some such remainder costs nothing. The right prices are the dual solution of the
cutting-stock problem: serve the observed shares from the fewest GPUs. A placement that loses more value than its
share's price is one that the best packing of the forecast would never make.
"""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from moorage.model.quantity import UNIT

Floats = NDArray[np.float64]

MAX_SIZES = 24
_MAX_PIVOTS = 200
_TOLERANCE = 1e-7


def remainder_value(shares: Counter[int]) -> Floats:
    """In GPUs, for each remainder from 0 to 1000 thousandths. Solved by the simplex method with generated columns."""
    sizes, demand = zip(*shares.most_common(MAX_SIZES), strict=True)
    # The first basis fills each GPU with shares of one size.
    inverse = np.diag([1 / (UNIT // size) for size in sizes])
    gpus = inverse.diagonal() * demand
    for _ in range(_MAX_PIVOTS):
        prices: list[float] = inverse.sum(axis=0).tolist()
        value = _best_fillings(sizes, prices)
        if value[UNIT] < 1 + _TOLERANCE:
            break
        direction = (inverse * _filling(sizes, prices, value.tolist())).sum(axis=1)
        leaving = min(np.flatnonzero(direction > _TOLERANCE), key=lambda row: gpus[row] / direction[row])
        pivot_row, step = inverse[leaving] / direction[leaving], gpus[leaving] / direction[leaving]
        inverse -= np.outer(direction, pivot_row)
        gpus -= direction * step
        inverse[leaving], gpus[leaving] = pivot_row, step
    return np.minimum(value, 1)


def _best_fillings(sizes: tuple[int, ...], prices: list[float]) -> Floats:
    """The highest price that fits in each remainder: an unbounded knapsack, where doubling stands for repetition."""
    value = np.zeros(UNIT + 1)
    for size, price in zip(sizes, prices, strict=True):
        while price > _TOLERANCE and size <= UNIT:
            np.maximum(value[size:], value[:-size] + price, out=value[size:])
            size, price = 2 * size, 2 * price
    return value


def _filling(sizes: tuple[int, ...], prices: list[float], value: list[float]) -> list[int]:
    """How many shares of each size make up the best filling of a whole GPU."""
    counts = [0] * len(sizes)
    room = UNIT
    while value[room] > _TOLERANCE:
        fitting = (index for index, size in enumerate(sizes) if size <= room and prices[index] > _TOLERANCE)
        best = max(fitting, key=lambda index: value[room - sizes[index]] + prices[index])
        counts[best] += 1
        room -= sizes[best]
    return counts
