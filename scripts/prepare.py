"""Installing what the tests need. This file needs only the standard library."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from bootstrap import PROJECT, ensure_environment

SERVICE_POLICY = Path("/usr/sbin/policy-rc.d")


def prepare(debian_packages: dict[str, str]) -> None:
    """Put the checkout's environment on PATH. `debian_packages` has the package of each program that is needed."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every process that a test starts would compile its imports.
    os.environ["PATH"] = f"{ensure_environment(dev=True)}:{os.environ['PATH']}"
    if "MOORAGE_TEST_TOOLS" not in os.environ and not passes(["python", "scripts/conda_tools.py", ".tools"]):
        print("The tests of Kubernetes and of Prometheus cannot run without conda-forge.", file=sys.stderr)
    ensure_debian_packages(debian_packages)


def ensure_debian_packages(packages: dict[str, str]) -> None:
    path = f"{os.environ['PATH']}:/usr/sbin"
    missing = [package for program, package in packages.items() if not shutil.which(program, path=path)]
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
