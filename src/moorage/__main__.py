"""Starts the `moorage` command."""

import atexit
import gc
import os
import sys
from contextlib import suppress

# Importing makes this many objects and no garbage, so with Python's own 700 a tenth of a short command is collecting.
ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000


def run() -> None:
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
    from moorage.cli.main import main

    status: list[object] = []
    atexit.register(_leave, status)  # As the first, it runs after those of the libraries that a command imports.
    try:
        main(prog_name="moorage")
    except SystemExit as ending:
        status.append(ending.code)
        raise


def _leave(status: list[object]) -> None:
    """Exit without taking every module and object apart, which would be a twentieth of a short command."""
    if status and isinstance(status[0], int):
        with suppress(OSError):  # Python's own exit then reports what could not be written.
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(status[0])


if __name__ == "__main__":
    run()
