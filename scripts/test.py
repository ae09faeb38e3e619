#!/usr/bin/env python3
"""Set everything up, then check style, types and layers and run every test. It needs only Python.

With arguments, it passes them to pytest and runs nothing else: `scripts/test.py tests/engine -k gang`.
"""

import sys
import time

from prepare import passes, prepare

DEBIAN_PACKAGES = {"chromium": "chromium", "pg_createcluster": "postgresql", "slapd": "slapd"}
CHECKS = [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]]
PYTEST = ["pytest", "-ptests.support.workers", "--numprocesses=2", "--no-loadscope-reorder", "--durations=10", "-ra"]


def main() -> None:
    started = time.monotonic()
    prepare(DEBIAN_PACKAGES)

    commands = [[*PYTEST, *sys.argv[1:]]] if sys.argv[1:] else [*CHECKS, PYTEST]
    failed = [command[0] for command in commands if not passes(command)]
    print(f"\n{'Failed: ' + ', '.join(failed) if failed else 'All passed'} in {time.monotonic() - started:.0f} s.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
