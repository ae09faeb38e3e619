"""Delimited tables with a header line, with any common separator and any title lines."""

import csv
import io
from collections.abc import Callable, Iterator
from itertools import islice

from moorage.model.errors import MoorageError
from moorage.simulator.input.column_options import key
from moorage.simulator.input.traces.trace import truncated_error

HEADER_WITHIN_LINES = 100
MAX_COLUMNS = 1000
SAMPLE_ROWS = 1000
_SEPARATORS = ",;\t|"

Row = tuple[int, list[str]]
"""A line number, and the cells."""


def is_total(row: list[str]) -> bool:
    """Whether it is headed like the row of sums that ends a spreadsheet."""
    return key(next(cell for cell in row if cell.strip())) in ("total", "totals", "grandtotal", "sum")


class Table:
    def __init__(self, content: str, source: str, separator: str, header_line: int, headings: list[str]) -> None:
        if len(headings) > MAX_COLUMNS:
            raise MoorageError(f"{source}, line {header_line}: a table may have at most {MAX_COLUMNS:,} columns")
        self.content = content
        self.source = source
        self.separator = separator
        self.header_line = header_line
        self.headings = [heading.strip() for heading in headings]
        self.keys = [key(heading) for heading in headings]

    @classmethod
    def find(cls, content: str, source: str, is_known: Callable[[str], object]) -> "Table | None":
        """The table under the first line that has two known headings. `is_known` takes a heading's `key`."""
        for number, line in enumerate(content.split("\n", HEADER_WITHIN_LINES)[:HEADER_WITHIN_LINES], 1):
            for separator in filter(line.__contains__, _SEPARATORS):
                headings = next(
                    csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True)
                )
                if sum(1 for heading in set(map(key, headings)) if is_known(heading)) >= 2:
                    return cls(content, source, separator, number, headings)
        return None

    def sample(self) -> list[Row]:
        return list(islice(self.rows(), SAMPLE_ROWS))

    def rows(self) -> Iterator[Row]:
        """Each row, at least as wide as the header. Empty rows and comments are left out."""
        lines = islice(io.StringIO(self.content), self.header_line, None)
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        width, line = len(self.headings), self.header_line + 1
        last_line = self.content.count("\n") + 1
        try:
            for row in reader:
                start, line = line, self.header_line + reader.line_num + 1
                if not "".join(row).strip():
                    continue
                if len(row) < width:
                    if row[0].startswith(("#", "```")):
                        continue
                    if line - start > 1:
                        raise MoorageError(f"{self.source}, line {start}: a quote is opened and never closed")
                    if start == last_line:
                        raise truncated_error(self.source, start)
                    row += [""] * (width - len(row))
                yield start, row
        except csv.Error as error:
            raise MoorageError(f"{self.source}, line {line}: {error}; is a quote left open?") from None
