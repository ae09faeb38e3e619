"""Delimited tables with a header line, with any common separator and any title lines."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

from moorage.model.errors import MoorageError
from moorage.model.quantity import UNIT
from moorage.simulator.input.traces import cells
from moorage.simulator.input.traces.trace import BadRow, truncated_error

HEADER_WITHIN_LINES = 100
MAX_COLUMNS = 1000
_SEPARATORS = ",;\t|"
_EMPTY = frozenset(("", "-", "na", "n/a", "#n/a", "nan", "null", "none", "unknown"))

Reader = Callable[[str, bool], Any]
"""From a cell's text, and whether commas may be decimal marks, to its value."""
Columns = Mapping[str, tuple[str, Reader]]
"""From a heading's `key` to a field and its reader. Where several headings give one field, the first listed wins."""


def key(heading: str) -> str:
    """`Run time (s)`, `run_time_s` and `RunTimeS` are the same heading."""
    return re.sub(r"[\W_]", "", heading).lower()


def columns(field: str, reader: Reader, headings: str) -> Columns:
    return {key(heading): (field, reader) for heading in headings.split()}


def is_total(row: list[str]) -> bool:
    """Whether it is headed like the row of sums that ends a spreadsheet."""
    return key(next(cell for cell in row if cell.strip())) in ("total", "totals", "grandtotal", "sum")


def text(cell: str, _: bool) -> str:
    return cell


def _thousandths(cell: str, decimal_comma: bool) -> int:
    return round(cells.number(cell, decimal_comma) * UNIT)


RESOURCE_COLUMNS: Columns = {
    **columns("cpus", cells.cores, "cpus cpu vcore vcores vcpus cores num_cpus ncpus processors processors_req"),
    **columns("cpus", cells.whole, "cpu_milli"),
    **columns("memory", cells.size, "memory mem ram"),
    **columns("memory", partial(cells.size, bare_unit=1), "memory_bytes"),
    **columns("memory", partial(cells.size, bare_unit=cells.MIB), "memory_mib memory_mb mem_mb mem_req"),
    **columns("memory", partial(cells.size, bare_unit=1024 * cells.MIB), "memory_gib memory_gb mem_gb ram_gb"),
    **columns("gpus", _thousandths, "gpus gpu nvidia.com/gpu num_gpus num_gpu gpu_num ngpus gpus_req num_chips"),
}


class Table:
    def __init__(self, content: str, source: str, separator: str, header_line: int) -> None:
        self.source = source
        self._content = content
        self._separator = separator
        self._header_line = header_line
        line = next(islice(io.StringIO(content), header_line - 1, None))
        self.headings = [heading.strip() for heading in _split(line, separator)]
        if len(self.headings) > MAX_COLUMNS:
            raise MoorageError(f"{source}, line {header_line}: a table may have at most {MAX_COLUMNS:,} columns")
        self.keys = [key(heading) for heading in self.headings]
        self.fields: dict[str, tuple[int, Reader]] = {}
        """The place and the reader of each field that `bind` found."""

    @classmethod
    def find(cls, content: str, source: str, known: Columns) -> "Table | None":
        """The table under the first line that has two known headings."""
        for number, line in enumerate(islice(io.StringIO(content), HEADER_WITHIN_LINES), 1):
            for separator in _SEPARATORS:
                if len({key(heading) for heading in _split(line, separator)} & known.keys()) >= 2:
                    return cls(content, source, separator, number)
        return None

    def bind(self, known: Columns) -> None:
        for heading, (field, reader) in known.items():
            if heading in self.keys and field not in self.fields:
                if self.keys.count(heading) > 1:
                    name = self.headings[self.keys.index(heading)]
                    raise MoorageError(f"{self.source}, line {self._header_line}: two columns are called `{name}`")
                self.fields[field] = self.keys.index(heading), reader

    def unbound(self) -> dict[int, str]:
        """The headings that give no field, by their place."""
        bound = {place for place, _ in self.fields.values()}
        return {place: heading for place, heading in enumerate(self.headings) if heading and place not in bound}

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row with its line number, at least as wide as the header. Empty rows and comments are left out."""
        lines = islice(io.StringIO(self._content), self._header_line, None)
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True)
        last_line, width = self._content.count("\n") + 1, len(self.headings)
        line = self._header_line + 1
        try:
            for row in reader:
                start, line = line, self._header_line + reader.line_num + 1
                if not "".join(row).strip() or (row[0].startswith(("#", "```")) and len(row) < width):
                    continue
                if len(row) < width and line - start > 1:
                    raise MoorageError(f"{self.source}, line {start}: a quote is opened and never closed")
                if len(row) < width and start == last_line:
                    raise truncated_error(self.source, start)
                yield start, row + [""] * (width - len(row))
        except csv.Error as error:
            raise MoorageError(f"{self.source}, line {line}: {error}; is a quote left open?") from None

    def read(self, line: int, row: list[str]) -> dict[str, Any]:
        """The fields whose cells are not empty. Raises Unusable."""
        if len(row) > len(self.headings) and "".join(row[len(self.headings) :]).strip():
            raise BadRow("there are more cells than headings")
        values, decimal_comma = {}, self._separator == ";"
        for field, (place, reader) in self.fields.items():
            cell = row[place].strip()
            if cell.lower() in _EMPTY:
                continue
            try:
                values[field] = reader(cell, decimal_comma)
            except BadRow as error:
                raise BadRow(f"`{self.headings[place]}` {error}") from None
            except cells.AmbiguousCell as error:
                raise MoorageError(f"{self.source}, line {line}, column `{self.headings[place]}`: {error}") from None
        return values


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])
