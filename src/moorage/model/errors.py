"""The errors that users see."""


class MoorageError(Exception):
    """An error in the input or the environment. Its message names the place and the cause, and needs no traceback."""


def quoted(text: str) -> str:
    """Users' text for a message: in backticks, on one line, and truncated."""
    short = text if len(text) <= 100 else text[:100] + "..."
    return f"`{short if short.isprintable() else ascii(short)[1:-1]}`"
