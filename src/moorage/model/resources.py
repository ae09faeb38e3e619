"""Amounts of several resource types. A missing type is zero in `Resources` and unlimited in `Limit`."""

from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from functools import lru_cache
from typing import Self

from moorage.model.quantity import format_quantity, parse_each, parse_quantity, round_quantity


class Amounts(Mapping[str, int]):
    """An immutable map from resource type to thousandths, in name order."""

    __slots__ = ("_amounts", "_hash")

    def __init__(self, thousandths: Mapping[str, int] | None = None) -> None:
        self._amounts = dict(sorted(thousandths.items())) if thousandths else {}
        self._hash = hash(tuple(self._amounts.items()))

    @classmethod
    def parse(cls, quantities: Mapping[str, object]) -> Self:
        """Read quantities as people write them: `{"vcore": "500m", "memory": "4Gi"}`."""
        return cls(parse_each(quantities, parse_quantity))

    def quantities(self) -> dict[str, str]:
        """The inverse of `parse`."""
        return {name: format_quantity(amount, name) for name, amount in self._amounts.items()}

    def values(self) -> ValuesView[int]:
        return self._amounts.values()

    def items(self) -> ItemsView[str, int]:
        return self._amounts.items()

    def __contains__(self, name: object) -> bool:
        return name in self._amounts

    def __getitem__(self, name: str) -> int:
        return self._amounts[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._amounts)

    def __len__(self) -> int:
        return len(self._amounts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._amounts == other._amounts

    def __reduce__(self) -> tuple[type[Self], tuple[dict[str, int]]]:
        # String hashes differ between processes, so the cached hash must not be pickled.
        return type(self), (self._amounts,)

    def __repr__(self) -> str:
        return f"{type(self).__name__}.parse({self.quantities()})"

    def __str__(self) -> str:
        return ", ".join(f"{round_quantity(amount, name)} {name}" for name, amount in self.items()) or "nothing"


class Resources(Amounts):
    """A request, a usage or a capacity. A missing type is zero, and a zero is never stored."""

    __slots__ = ()

    def __init__(self, thousandths: Mapping[str, int] | None = None) -> None:
        if thousandths and not all(thousandths.values()):
            thousandths = {name: amount for name, amount in thousandths.items() if amount}
        super().__init__(thousandths)

    def __add__(self, other: "Resources") -> "Resources":
        mine = self._amounts
        return Resources(mine | {name: mine.get(name, 0) + amount for name, amount in other.items()})

    def __sub__(self, other: "Resources") -> "Resources":
        return self + other * -1

    def __mul__(self, count: int) -> "Resources":
        return Resources({name: amount * count for name, amount in self.items()})

    def fits_in(self, capacity: "Resources") -> bool:
        return all(amount <= capacity._amounts.get(name, 0) for name, amount in self.items())


class Limit(Amounts):
    """A bound, or a guarantee. A missing type is unlimited, and a zero forbids the type."""

    __slots__ = ()

    def __and__(self, other: "Limit") -> "Limit":
        """Both bounds at once: the minimum where both name a type, and otherwise the one that does."""
        mine = self._amounts
        return Limit(mine | {name: min(bound, mine.get(name, bound)) for name, bound in other.items()})

    def exceeded_by(self, amounts: Amounts) -> list[str]:
        return [name for name, bound in self.items() if amounts._amounts.get(name, 0) > bound]


NOTHING = Resources()
UNLIMITED = Limit()


@lru_cache(maxsize=4096)
def parse_resources(*quantities: tuple[str, object]) -> Resources:
    """`Resources.parse` for the readers of large workloads, which repeat a few requests many times."""
    return Resources.parse(dict(quantities))
