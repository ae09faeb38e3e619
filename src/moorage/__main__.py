"""Starts the `moorage` command."""

import gc

# Importing makes this many objects and no garbage, so with Python's own 700 a tenth of a short command is collecting.
ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000


def run() -> None:
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
    from moorage.cli.main import main

    try:
        main(prog_name="moorage")
    finally:
        gc.freeze()  # Taking everything apart at exit would be time lost.


if __name__ == "__main__":
    run()
