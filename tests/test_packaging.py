"""Moorage as users get it: installed into a clean environment, and run far from the checkout."""

import contextlib
import gzip
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest

from tests.support import PROJECT
from tests.support.dockerfile import run_build_stage

pytestmark = pytest.mark.timeout(600)


def run(*command, **options):
    # Compiling every module of every dependency would double the time of an install.
    environment = os.environ | {"PIP_COMPILE": "false"} | options.pop("env", {})
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={folder}", cwd=PROJECT)
    [wheel] = folder.iterdir()
    return wheel


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """Those of an environment that starts empty. Its dependencies are downloaded only once."""
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin"


@pytest.fixture
def git_url(tmp_path):
    """A repository of the working tree, so that changes are tested before they are committed."""
    repository = tmp_path / "repository"
    git = ["git", f"--git-dir={repository}", f"--work-tree={PROJECT}"]
    run("git", "init", "--bare", repository)
    run(*git, "add", "--all", cwd=PROJECT)
    run(*git, "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "--no-gpg-sign", "-m", "Test")
    return f"git+{repository.as_uri()}"


@pytest.fixture
def state(tmp_path):
    """A state folder. The server that `moorage run` starts for it would linger, and is ended."""
    folder = str(tmp_path / "state")
    yield folder
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get("MOORAGE_STATE_DIR") == folder:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()


def test_the_wheel_holds_every_file_of_the_package(wheel):
    source = PROJECT / "src"
    files = {str(path.relative_to(source)) for path in source.glob("moorage/**/*") if path.is_file()}
    packed = set(zipfile.ZipFile(wheel).namelist())
    assert {name for name in files if "__pycache__" not in name} <= packed
    assert "moorage/py.typed" in packed
    assert {".css", ".html", ".js"} <= {Path(name).suffix for name in packed if name.startswith("moorage/server/")}


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_an_install_runs_a_command_and_replays_a_trace(origin, request, programs, state, tmp_path):
    run(programs / "pip", "uninstall", "--yes", "moorage")
    run(programs / "pip", "install", "--constraint", PROJECT / "requirements.txt", request.getfixturevalue(origin))
    elsewhere = {"cwd": tmp_path, "env": {"MOORAGE_STATE_DIR": state}}

    assert run(programs / "moorage", "run", "--", "echo", "moored", **elsewhere) == "moored\n"

    trace = tmp_path / "log.swf.gz"
    trace.write_bytes(gzip.compress((PROJECT / "examples/traces/cluster.swf").read_bytes()))
    summary = json.loads(run(programs / "moorage", "simulate", trace, "--json", **elsewhere))
    assert summary["total"]["starts"] == 29


def test_the_install_steps_of_the_dockerfile_work(tmp_path):
    run_build_stage(tmp_path / "source", prefix := tmp_path / "opt")
    assert sum(file.lstat().st_size for file in prefix.rglob("*")) < 200e6

    modules = "cli.serve_kubernetes", "kubernetes.webhook.server", "kubernetes.plugins.dra.cel"
    imports = ", ".join(f"moorage.{name}" for name in (*modules, "engine.placement.fragmentation.order"))
    run(prefix / "bin/python", "-c", f"import ldap3, uvloop, {imports}", cwd=tmp_path)
    assert "--kubernetes" in run(prefix / "bin/moorage", "serve", "--help", cwd=tmp_path)
