"""Command lines as getopt_long reads them. Python's own parsers have no `--option[=value]`."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from moorage.model.errors import MoorageError, quoted

T = TypeVar("T")


class Given(dict[str, str]):
    """Options by their long names, in the order of their last use. One without a value has an empty text."""

    def read(self, name: str, reader: Callable[[str], T]) -> T | None:
        try:
            return reader(self[name]) if name in self else None
        except (ValueError, MoorageError) as error:
            raise MoorageError(f"--{name}: {error}") from None

    def list(self, name: str) -> list[str]:
        return [item for item in self.get(name, "").split(",") if item]


class Options:
    """From words such as `--hold`, `--array,-a=` (it needs a value), `--nice=?` (it may have one) and `--jobs=+` (the
    values of several uses add up). Further names follow the first. `refused` has words too, with what to do instead.
    """

    def __init__(self, accepted: str, refused: Mapping[str, str] | None = None, *, has_command: bool = False) -> None:
        self._accepted = [*accepted.split(), "--help", "--usage", "--version,-V"]
        self._has_command = has_command
        self._by_spelling: dict[str, tuple[str, str, str | None]] = {}
        advice = {word: text for words, text in (refused or {}).items() for word in words.split()}
        for word in *self._accepted, *advice:
            names, equals, kind = word.partition("=")
            spellings = names.split(",")
            self._by_spelling |= dict.fromkeys(spellings, (spellings[0][2:], equals + kind, advice.get(word)))

    def usage(self) -> list[str]:
        words = (word.replace("=?", "[=VALUE]").replace("=+", "=").replace(",", ", ") for word in self._accepted)
        return [f"  {word}VALUE" if word.endswith("=") else f"  {word}" for word in words]

    def parse(self, words: Sequence[str]) -> tuple[Given, list[str]]:
        """With `has_command`, options end at the first argument."""
        given, arguments, rest = Given(), list[str](), list(reversed(words))
        while rest and not (arguments and self._has_command) and (word := rest.pop()) != "--":
            if not word.startswith("-") or word == "-":
                arguments.append(word)
                continue
            is_long = word.startswith("--")
            spelling, has_value, value = word.partition("=") if is_long else (word[:2], word[2:], word[2:])
            name, kind = self._find(spelling)
            if has_value and not kind:
                if is_long:
                    raise MoorageError(f"option {spelling} takes no value")
                rest.append(f"-{value}")
                value = ""
            elif not has_value and kind in ("=", "=+"):
                if not rest:
                    raise MoorageError(f"option {spelling} needs a value")
                value = rest.pop()
            before = given.pop(name, None)
            given[name] = f"{before},{value}" if before and kind == "=+" else value
        return given, arguments + rest[::-1]

    def _find(self, spelling: str) -> tuple[str, str]:
        """A long option may be shortened."""
        known = self._by_spelling
        found = {known[spelling]} if spelling in known else {known[s] for s in known if s.startswith(spelling)}
        if len(found) > 1:
            raise MoorageError(
                f"option {quoted(spelling)} is ambiguous: {', '.join(sorted(f'--{f[0]}' for f in found))}"
            )
        if not found:
            raise MoorageError(f"Moorage does not support the option {quoted(spelling)}; --help lists those it does")
        name, kind, advice = found.pop()
        if advice:
            raise unsupported(f"--{name}", advice)
        return name, kind


def unsupported(what: str, advice: str = "") -> MoorageError:
    return MoorageError(f"Moorage does not support {what}{advice and f'; {advice}'}")


def refuse_arguments(arguments: Sequence[str]) -> None:
    if arguments:
        raise MoorageError(f"unrecognized argument {quoted(arguments[0])}")
