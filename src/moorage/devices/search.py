"""Finds sets of NUMA nodes that contain enough slots. Our allocator and the kubelet predictor both search here.

The problem is a set cover, so no method is both exact and always fast. Bounds solve real machines in about two
steps a NUMA node; a budget of steps, which is a count and never a time, ends the search on contrived ones.
"""

from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from operator import mul, sub

from moorage.devices.layout import Zone

Target = tuple[int, int]
"""A set of slots, and how many of them the chosen NUMA nodes must contain."""
Zones = tuple[Zone, ...]

THOROUGH = 20_000
"""The step budget for a search that decides whether a task may start."""
QUICK = 80
"""The step budget for a search that only serves a preference."""
_ALWAYS_THOROUGH = 8  # NUMA nodes; so few have at most 70 sets of one size.
_WHOLE = 1 << 20


def satisfies(reach: int, targets: Sequence[Target]) -> bool:
    for slots, count in targets:  # noqa: SIM110 - a generator would double the cost of the hottest call
        if (slots & reach).bit_count() < count:
            return False
    return True


class Search:
    """Covers of `targets` by `zones`, which are given in order of preference."""

    def __init__(self, zones: Sequence[Zone], targets: Sequence[Target], budget: int = THOROUGH) -> None:
        self._targets = targets = [target for target in targets if target[1]]
        wanted = 0
        for slots, _ in targets:
            wanted |= slots
        self._zones = zones = [zone for zone in zones if zone.slots & wanted]
        self._steps = THOROUGH if len(zones) <= _ALWAYS_THOROUGH else budget
        self._gains = [[(zone.slots & slots).bit_count() for zone in zones] for slots, _ in targets]
        self._overlap = seen = 0
        for zone in zones:
            self._overlap |= seen & zone.slots & wanted
            seen |= zone.slots
        self.possible = satisfies(seen, targets)
        # Each target may be coverable while all together are not, so they are also bounded as one sum of fractions.
        self._weights = [-(-_WHOLE // count) for _, count in targets]
        self._joint = [0] * len(zones)
        for gains, weight, (_, count) in zip(self._gains, self._weights, targets, strict=True):
            self._joint = [
                total + (gain if gain < count else count) * weight
                for total, gain in zip(self._joint, gains, strict=True)
            ]

    def covers(self, size: int) -> Iterator[Zones]:
        """Covers by at most `size` zones. Later zones are left out first: for zones by id, the lowest bitmask leads."""
        zones, targets = self._zones, self._targets
        if size == 1 and targets:
            yield from ((zone,) for zone in zones if satisfies(zone.slots, targets))
            return
        stack: list[tuple[int, int, int, Zones, list[int], bool]] = [(len(zones), size, 0, (), self._missing(0), False)]
        dead_ends: set[tuple[int, ...]] | None = set()
        while stack and self._steps > 0:
            undecided, picks, reach, chosen, missing, widened = stack.pop()
            if widened:
                missed_before, missing = missing, self._missing(reach)
                if missing == missed_before:
                    continue
            if not any(missing):
                dead_ends = None  # A state that was met before may now have led somewhere.
                yield chosen
                continue
            self._steps -= 1
            if not picks or not self._could_cover(undecided, picks, missing):
                continue
            if dead_ends is not None:
                state = (undecided, picks, reach & self._overlap, *missing)
                if state in dead_ends:
                    continue
                dead_ends.add(state)
            zone = zones[undecided - 1]
            stack.append((undecided - 1, picks - 1, reach | zone.slots, (zone, *chosen), missing, True))
            stack.append((undecided - 1, picks, reach, chosen, missing, False))

    def _could_cover(self, undecided: int, picks: int, missing: list[int]) -> bool:
        """Whether the best `picks` of the first `undecided` zones could possibly supply what is missing."""
        jointly = 0
        for gains, weight, count in zip(self._gains, self._weights, missing, strict=True):
            if count and sum(sorted(gains[:undecided])[-picks:]) < count:
                return False
            jointly += count * weight
        return len(missing) == 1 or sum(sorted(self._joint[:undecided])[-picks:]) >= jointly

    def narrowest(self) -> Zones | None:
        """A cover by the fewest zones, or None if all of them together fall short."""
        if not self.possible:
            return None
        best = self._greedy()
        if len(self._targets) == 1 and not self._overlap:
            return best
        while len(best) > 1 and (better := next(self.covers(len(best) - 1), None)):
            best = better
        return best

    def _greedy(self) -> Zones:
        """Repeatedly takes the zone with the largest gain. Gains only fall, so only the top one is recomputed."""
        chosen: list[Zone] = []
        missing, reach = self._missing(0), 0
        heap = sorted((-gain, position) for position, gain in enumerate(self._joint))
        while any(missing):
            stale, position = heappop(heap)
            wider = reach | self._zones[position].slots
            still = self._missing(wider)
            gain = sum(map(mul, map(sub, missing, still), self._weights))
            if gain < -stale:
                heappush(heap, (-gain, position))
            else:
                chosen.append(self._zones[position])
                reach, missing = wider, still
        return tuple(chosen)

    def _missing(self, reach: int) -> list[int]:
        return [gap if (gap := count - (slots & reach).bit_count()) > 0 else 0 for slots, count in self._targets]
