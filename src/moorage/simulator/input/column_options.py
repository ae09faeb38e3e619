"""The `--column NAME=HEADING` options, which say what the columns of a trace or a node list mean."""

import re
from collections.abc import Iterator, Sequence

from moorage.model.errors import MoorageError, quoted

IGNORE = "ignore"


def key(heading: str) -> str:
    """`Run time (s)`, `run_time_s` and `RunTimeS` are the same heading."""
    return re.sub(r"[\W_]", "", heading).lower()


class ColumnOptions:
    """Each option applies to every input that has its heading."""

    def __init__(self, options: Sequence[str] = ()) -> None:
        self._pairs: list[tuple[str, str]] = []
        for option in options:
            name, _, heading = map(str.strip, option.partition("="))
            if not (name and heading):
                raise MoorageError(f"--column {quoted(option)}: write NAME=HEADING, such as gpus=cards")
            self._pairs.append((name, heading))
        self.keys = {key(heading) for _, heading in self._pairs}
        self._found: set[str] = set()
        self._headings_seen: list[str] = []

    def matching(self, headings: Sequence[str]) -> Iterator[tuple[str, int]]:
        """The name and the column number for each option that refers to one of these headings."""
        self._headings_seen += headings
        keys = list(map(key, headings))
        for name, heading in self._pairs:
            if key(heading) in keys:
                self._found.add(heading)
                yield name, headings.index(heading) if heading in headings else keys.index(key(heading))

    def check_all_found(self) -> None:
        for name, heading in self._pairs:
            if heading not in self._found:
                seen = ", ".join(dict.fromkeys(self._headings_seen))[:500]
                detail = f"the headings are: {seen}" if seen else "only a CSV or a dump of sacct has headings"
                raise MoorageError(f"--column {name}={heading}: there is no column {quoted(heading)}; {detail}")
