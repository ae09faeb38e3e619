"""Install the servers that tests run against from conda-forge, into the folder given. It needs py-rattler.

Further arguments name other packages to install instead.
"""

import asyncio
import os
import sys
from pathlib import Path

import rattler

PACKAGES = ["etcd", "kubernetes-client 1.34.*", "kubernetes-helm", "kubernetes-server 1.34.*", "prometheus"]


async def ensure_tools(prefix: Path, packages: list[str]) -> None:
    stamp, wanted = prefix / "installed.txt", "\n".join(packages)
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing into {prefix}: {', '.join(packages)}", file=sys.stderr)
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)
    stamp.write_text(wanted)


if __name__ == "__main__":
    asyncio.run(ensure_tools(Path(sys.argv[1]), sys.argv[2:] or PACKAGES))
    os._exit(0)  # Now and then, one of rattler's threads crashes an interpreter that is shutting down.
