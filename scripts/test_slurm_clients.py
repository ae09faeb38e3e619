#!/usr/bin/env python3
"""Set everything up, then run the real submitit, Snakemake, dask-jobqueue and Parsl against Slurm's commands.

Arguments go to pytest: `scripts/test_slurm_clients.py -k submitit`.
"""

import os
import sys
import venv

from bootstrap import PROJECT
from prepare import passes, prepare

REQUIREMENTS = PROJECT / "tests/slurm_clients/requirements.txt"
ENVIRONMENT = PROJECT / ".tools/slurm-clients"


def install_clients() -> bool:
    """They get an environment of their own, since their pins are not Moorage's."""
    # The path counts, because an environment does not survive a move.
    stamp, wanted = ENVIRONMENT / "installed.txt", f"{ENVIRONMENT}\n{REQUIREMENTS.read_text()}"
    if stamp.exists() and stamp.read_text() == wanted:
        return True
    venv.create(ENVIRONMENT, symlinks=True, clear=True)
    pip = ["python", "-m", "pip", f"--python={ENVIRONMENT}/bin/python"]
    if not passes([*pip, "install", "--quiet", "--no-deps", "--no-compile", f"--requirement={REQUIREMENTS}"]):
        return False
    stamp.write_text(wanted)
    return True


def main() -> None:
    prepare({})
    os.environ["MOORAGE_TEST_SLURM_CLIENTS"] = str(ENVIRONMENT / "bin")
    pytest = ["pytest", "tests/slurm_clients", "--numprocesses=2", "--timeout=600", "--durations=5", "-ra"]
    sys.exit(not (install_clients() and passes([*pytest, *sys.argv[1:]])))


if __name__ == "__main__":
    main()
