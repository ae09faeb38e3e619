"""Starts one of Slurm's commands. The first argument is the path under which it was called."""

import gc
import importlib
import os
import signal
import sys
from pathlib import Path

from moorage.__main__ import ALLOCATIONS_BETWEEN_COLLECTIONS
from moorage.model.errors import MoorageError
from moorage.slurm import COMMANDS, VERSION
from moorage.slurm.session import print_error, print_lines


def run(name: str, words: list[str]) -> int:
    if name not in COMMANDS:
        raise MoorageError(f"this file must be named as one of {', '.join(COMMANDS)}")
    command = importlib.import_module(f"moorage.slurm.{name}")
    given, arguments = command.OPTIONS.parse(words)
    if "version" in given:
        print_lines([f"slurm {VERSION}"])
    elif "help" in given or "usage" in given:
        print_lines([f"{name}, by Moorage. {command.__doc__}", "", "Options:", *command.OPTIONS.usage()])
    else:
        return int(command.main(given, arguments) or 0)
    return 0


def exit_status() -> int:
    try:
        return run(Path(sys.argv[0]).name, sys.argv[1:])
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (MoorageError, OSError) as error:
        print_error(error)
        return 1


if __name__ == "__main__":
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
    del sys.argv[0]
    os._exit(exit_status())  # All output is flushed, and a thread of srun may still be reading standard input.
