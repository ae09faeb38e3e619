"""The errors and warnings of a configuration, with their line numbers."""

from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from moorage.model.errors import MoorageError

MAX_PROBLEMS = 1000

Severity = Literal["error", "warning"]


class Problem(Struct, frozen=True):
    line: int
    queue: str | None
    message: str
    severity: Severity = "error"

    def __str__(self) -> str:
        return f"line {self.line}: " + (f"queue {self.queue}: " if self.queue else "") + self.message


class ConfigError(MoorageError):
    """A configuration that cannot be used. `problems` has its errors, in file order."""

    def __init__(self, problems: Iterable[Problem], source: str = "") -> None:
        self.problems = list(problems)
        self.source = source
        super().__init__(self.problems, source)

    def __str__(self) -> str:
        return "\n".join(f"{self.source}, {problem}" if self.source else str(problem) for problem in self.problems)


class Report:
    """Collects problems, so that one reading finds them all."""

    def __init__(self) -> None:
        self._found: dict[Severity, dict[Problem, None]] = {"error": {}, "warning": {}}

    def add(self, problem: Problem) -> None:
        found = self._found[problem.severity]
        if len(found) < MAX_PROBLEMS:
            found[problem] = None
        elif problem.severity == "error":
            message = f"more than {MAX_PROBLEMS:,} errors; fix these errors first"
            raise ConfigError([*self.errors(), Problem(problem.line, None, message)])

    def errors(self) -> list[Problem]:
        return sorted(self._found["error"], key=lambda problem: problem.line)

    def problems(self) -> list[Problem]:
        return sorted([*self._found["error"], *self._found["warning"]], key=lambda problem: problem.line)


@lru_cache(maxsize=1024)
def closest(word: str, known: tuple[str, ...]) -> str | None:
    """The known word that `word` is probably a typo of."""
    import difflib

    return next(iter(difflib.get_close_matches(word[:100].lower(), known, n=1, cutoff=0.75)), None)


def suggestion(word: str, known: Collection[str]) -> str:
    match = closest(word, tuple(known))
    return f"did you mean `{match}`?" if match else "use one of " + ", ".join(f"`{name}`" for name in known)
