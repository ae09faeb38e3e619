"""The server that a client starts when there is none. Its standard input is the state's lock.

Its standard error goes to that client until it is ready, and the client takes the end of it as the sign to connect.
"""

import asyncio
import logging
import os
import sys
from pathlib import Path

from moorage.host.api.protocol import ServerInfo
from moorage.host.controller.main import serve
from moorage.model.errors import MoorageError


def main(state: Path) -> None:
    if os.fork():
        os._exit(0)
    os.chdir("/")
    with (state / "server.log").open("a") as log:
        logging.basicConfig(stream=log, level=logging.WARNING, format="%(asctime)s %(message)s")

        def ready(_: ServerInfo) -> None:
            os.dup2(log.fileno(), sys.stderr.fileno())

        try:
            asyncio.run(serve(state, None, ready))
        except (MoorageError, OSError) as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
