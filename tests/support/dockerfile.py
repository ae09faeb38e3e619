"""The Dockerfile, carried out without a container engine."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import PROJECT

PREFIX = "/opt/moorage"


def stages():
    """The instructions of each stage, as pairs such as `("USER", "0")`."""
    text = (PROJECT / "Dockerfile").read_text().replace("\\\n", "")
    return [re.findall(r"^([A-Z]+) (.+)", stage, re.MULTILINE) for stage in re.split(r"(?m)^FROM .*", text)[1:]]


def run_build_stage(source, prefix):
    """Its COPY and RUN lines, in the new directory `source`. What they would install goes to `prefix`."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    source.mkdir()
    for instruction, words in stages()[0]:
        if instruction == "COPY":
            *names, target = words.split()
            for name in names:
                if (PROJECT / name).is_dir():
                    shutil.copytree(PROJECT / name, source / target, ignore=shutil.ignore_patterns("__pycache__"))
                else:
                    shutil.copy(PROJECT / name, source / target)
        elif instruction == "RUN":
            command = ["sh", "-c", words.replace(PREFIX, str(prefix))]
            finished = subprocess.run(command, cwd=source, env=environment, capture_output=True, text=True)
            assert finished.returncode == 0, finished.stdout + finished.stderr
    shutil.rmtree(source)


def image_config():
    last = dict(stages()[-1])
    return {
        "Env": last["ENV"].replace("$PATH", "/usr/bin:/bin").split(),
        "User": last["USER"],
        "Entrypoint": json.loads(last["ENTRYPOINT"]),
        "Cmd": json.loads(last["CMD"]),
    }
