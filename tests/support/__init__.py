"""What tests of several packages share."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

PROJECT = Path(__file__).resolve().parents[2]
CASES = PROJECT / "tests/cases"
MOORAGE = [sys.executable, "-m", "moorage"]


def require(condition, what):
    """Skip a test whose tools are missing, except in CI, where nothing is skipped."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def eventually(probe, seconds=60, not_yet=(AssertionError,)):
    """Call `probe` until it returns something true, and return that. The errors of `not_yet` count as false."""
    deadline, pause = time.monotonic() + seconds, 0.02
    while True:
        try:
            result = probe()
            assert result, f"still {result!r} after {seconds} s"
            return result
        except not_yet:
            if time.monotonic() > deadline:
                raise
        time.sleep(pause)
        pause = min(pause * 1.3, 0.3)


def read_cases(name):
    return [json.loads(line) for line in (CASES / f"{name}.jsonl").read_text().splitlines()]


def moorage(*words, **options):
    """Run the command and return the finished process."""
    return subprocess.run([*MOORAGE, *map(str, words)], capture_output=True, text=True, timeout=120, **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
