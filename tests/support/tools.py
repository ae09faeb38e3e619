"""Programs from conda-forge, which scripts/test.py installs."""

import os
from pathlib import Path

from tests.support import PROJECT, require


def tool(name):
    """The path of etcd, helm, kubectl, prometheus or one of the kube-* servers."""
    path = Path(os.environ.get("MOORAGE_TEST_TOOLS", PROJECT / ".tools")) / "bin" / name
    require(path.exists(), f"{name}: run scripts/test.py once, or set MOORAGE_TEST_TOOLS to a conda prefix")
    return path
