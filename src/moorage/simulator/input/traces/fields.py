"""Which column of a table gives which field, and the values of a row."""

import shlex
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import lru_cache
from typing import Any

from moorage.model.errors import MoorageError, quoted
from moorage.simulator.input.column_options import IGNORE, ColumnOptions, key
from moorage.simulator.input.traces import cells
from moorage.simulator.input.traces.headings import RESOURCES, Column, Vocabulary, resembled_field, unit_of
from moorage.simulator.input.traces.table import Table
from moorage.simulator.input.traces.trace import BadRow

_EMPTY = frozenset(("", "-", "na", "n/a", "#n/a", "nan", "null", "none", "unknown"))
_AMOUNTS = (*RESOURCES, "nodes", "workers")
RowReader = Callable[[int, list[str]], dict[str, Any]]
"""From a line number and its cells to the fields whose cells are not empty. Raises BadRow."""


def option_for(name: str, heading: str) -> str:
    return f"--column {shlex.quote(f'{name}={heading[:100]}')}"


def unused_column_error(table: Table, heading: str, field: str) -> MoorageError:
    return MoorageError(
        f"{table.source}, line {table.header_line}: the column {quoted(heading)} looks like `{field}`, and would go "
        f"unused. Read it with {option_for(field, heading)}, or leave it out with {option_for(IGNORE, heading)}"
    )


class Fields:
    """Options bind their columns first, then `bind` may bind more, then `bind_known_headings` takes the rest."""

    def __init__(self, table: Table, vocabulary: Vocabulary, options: ColumnOptions) -> None:
        self.table = table
        self.places: dict[str, int] = {}
        self.columns: dict[str, Column] = {}
        self.ignored: set[int] = set()
        self.sample = table.sample()
        self._vocabulary = vocabulary
        self._decimal_comma = table.separator == ";"
        for name, place in options.matching(table.headings):
            if key(name) == IGNORE:
                self.ignored.add(place)
            elif not self.bind(name, place):
                option = option_for(name, table.headings[place])
                raise MoorageError(f"{table.source}: {option} repeats a name, or names none of: {vocabulary.names}")
        self.given = set(self.places)
        """The fields that options name."""

    def __contains__(self, field: str) -> bool:
        return field in self.places

    def heading(self, field: str) -> str:
        return self.table.headings[self.places[field]]

    def bind(self, name: str, place: int) -> bool:
        """Read a column as if it were called `name`, unless that field has a column already."""
        meaning = self._vocabulary.column
        column = meaning(key(name) + unit_of(self.table.headings[place])) or meaning(key(name))
        if not column or column.field in self:
            return False
        self.places[column.field], self.columns[column.field] = place, column
        return True

    def unbind(self, field: str) -> None:
        del self.places[field], self.columns[field]

    def unbound(self) -> dict[int, str]:
        """The headings that give no field and are not ignored, by column number."""
        taken = {*self.places.values(), *self.ignored}
        return {place: heading for place, heading in enumerate(self.table.headings) if heading and place not in taken}

    def bind_known_headings(self) -> None:
        table = self.table
        known = [(column, place) for place in self.unbound() if (column := self._vocabulary.column(table.keys[place]))]
        misfits: dict[str, str] = {}
        for column, place in sorted(known, key=lambda pair: (not self.texts(pair[1]), pair[0].rank)):
            if column.field in self:
                continue
            if sum(table.keys[other] == table.keys[place] for _, other in known) > 1:
                name = table.headings[place]
                raise MoorageError(f"{table.source}, line {table.header_line}: two columns are called `{name}`")
            if column.field in _AMOUNTS and (misfit := self._misfit(column, place)):
                misfits.setdefault(column.field, misfit)
            elif column.field not in misfits or self.texts(place):
                self.places[column.field], self.columns[column.field] = place, column
        for field, misfit in misfits.items():
            if field not in self:
                raise MoorageError(misfit)

    def refuse_unused(self, wanted: Collection[str]) -> None:
        """A column that seems to hold a wanted field must not be dropped in silence."""
        for place, heading in self.unbound().items():
            field = resembled_field(heading)
            if field and field in wanted and field not in self and self.texts(place):
                raise unused_column_error(self.table, heading, field)

    def texts(self, place: int) -> dict[int, str]:
        """The cells of the sample that are not empty, by line."""
        return {line: text for line, row in self.sample if (text := row[place].strip()).lower() not in _EMPTY}

    def _misfit(self, column: Column, place: int) -> str | None:
        """An error message, if most of the column's values cannot be read."""
        texts, errors = self.texts(place), {}
        for line, text in texts.items():
            try:
                with suppress(cells.AmbiguousCell):
                    column.read(text, self._decimal_comma)
            except BadRow as error:
                errors[line] = error
        if 2 * len(errors) <= len(texts):
            return None
        line, heading = min(errors), self.table.headings[place]
        return (
            f"{self.table.source}, line {line}: `{heading}` {errors[line]} ({quoted(texts[line])}), as in most rows. "
            f"Name the right column with --column {column.field}=HEADING, or leave this one out with "
            f"{option_for(IGNORE, heading)}"
        )

    def row_reader(self, optional: Collection[str] = ()) -> RowReader:
        """A cell of an `optional` field that cannot be read counts as empty."""
        readers = [(field, place, self._cell_reader(field, field in optional)) for field, place in self.places.items()]
        width = len(self.table.headings)

        def read(line: int, row: list[str]) -> dict[str, Any]:
            if len(row) > width and "".join(row[width:]).strip():
                raise BadRow("there are more cells than headings")
            try:
                return {field: value for field, place, parse in readers if (value := parse(row[place])) is not None}
            except cells.AmbiguousCell as error:
                raise MoorageError(f"{self.table.source}, line {line}, {error}") from None

        return read

    def _cell_reader(self, field: str, is_optional: bool) -> Callable[[str], Any]:
        heading, parse, decimal_comma = self.heading(field), self.columns[field].read, self._decimal_comma

        def read(cell: str) -> Any:
            cell = cell.strip()
            try:
                return None if cell.lower() in _EMPTY else parse(cell, decimal_comma)
            except (BadRow, cells.AmbiguousCell) as error:
                if is_optional:
                    return None
                if isinstance(error, BadRow):
                    raise BadRow(f"`{heading}` {error}") from None
                advice = f", or give its unit, as in {option_for('memory_gb', heading)}" if "unit" in str(error) else ""
                raise cells.AmbiguousCell(f"column `{heading}`: {error}{advice}") from None

        # Ids and instants do not repeat, but the cells of the other columns do.
        return read if field in ("id", "submit", "start", "end") else lru_cache(maxsize=8192)(read)
