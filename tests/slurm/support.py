"""Slurm's commands, installed as users install them."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support import eventually, moorage


class Commands:
    def __init__(self, directory, environment, folder):
        assert moorage("slurm", "--install", directory).returncode == 0
        clean = {name: value for name, value in environment.items() if not name.startswith(("SLURM_", "SBATCH_"))}
        self.env, self.folder = (
            clean | {"PATH": f"{directory}:{Path(sys.executable).parent}:{os.environ['PATH']}"},
            folder,
        )

    def run(self, *words, env=None, input=""):
        options = {"env": self.env | (env or {}), "cwd": self.folder, "input": input, "timeout": 600}
        done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def __call__(self, *words, **options):
        done = self.run(*words, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def refusal(self, *words, **options):
        done = self.run(*words, **options)
        assert (done.returncode, done.stdout) == (1, "")
        return done.stderr

    def submit(self, body, *options, **more):
        return int(self("sbatch", "--parsable", *options, input=f"#!/bin/bash\n{body}\n", **more))

    def text(self, name):
        return (self.folder / name).read_text()

    def until(self, *names):
        eventually(lambda: all((self.folder / name).exists() for name in names))
