#!/usr/bin/env python3
"""Set everything up, then check style, types and layers and run every test. It needs only Python.

With arguments, it passes them to pytest and runs nothing else: `scripts/test.py tests/engine -k gang`.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from bootstrap import PROJECT, ensure_environment

DEBIAN_PACKAGES = ["chromium", "slapd"]
SERVICE_POLICY = Path("/usr/sbin/policy-rc.d")
CHECKS = [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]]
PYTEST = ["pytest", "-ptests.support.workers", "--numprocesses=2", "--no-loadscope-reorder", "--durations=10", "-ra"]


def ensure_debian_packages() -> None:
    path = f"{os.environ['PATH']}:/usr/sbin"
    missing = [package for package in DEBIAN_PACKAGES if not shutil.which(package, path=path)]
    if missing and not (os.geteuid() == 0 and shutil.which("apt-get") and apt_installs(missing)):
        print(f"Some tests cannot run without: sudo apt-get install {' '.join(missing)}", file=sys.stderr)


def apt_installs(packages: list[str]) -> bool:
    with contextlib.ExitStack() as afterwards:
        if not SERVICE_POLICY.exists():  # Debian starts a server as it installs it, unless this program says no.
            SERVICE_POLICY.write_text("#!/bin/sh\nexit 101\n")
            afterwards.callback(SERVICE_POLICY.unlink)
            SERVICE_POLICY.chmod(0o755)
        apt = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        passes([*apt, "update"])
        return passes([*apt, "install", "--no-install-recommends", *packages])


def passes(command: list[str]) -> bool:
    print(f"\n$ {' '.join(command)}", flush=True)
    return subprocess.run(command, cwd=PROJECT).returncode == 0


def main() -> None:
    started = time.monotonic()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every process that a test starts would compile its imports.
    os.environ["PATH"] = f"{ensure_environment(dev=True)}:{os.environ['PATH']}"
    if "MOORAGE_TEST_TOOLS" not in os.environ and not passes(["python", "scripts/conda_tools.py", ".tools"]):
        print("The tests of Kubernetes and of Prometheus cannot run without conda-forge.", file=sys.stderr)
    ensure_debian_packages()

    commands = [[*PYTEST, *sys.argv[1:]]] if sys.argv[1:] else [*CHECKS, PYTEST]
    failed = [command[0] for command in commands if not passes(command)]
    print(f"\n{'Failed: ' + ', '.join(failed) if failed else 'All passed'} in {time.monotonic() - started:.0f} s.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
