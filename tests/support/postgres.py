"""A real PostgreSQL server on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest

from tests.support import eventually, free_port, require

PASSWORD = "the-tests-password"
NOBODY = 65534


class Postgres:
    def __enter__(self):
        found = [*Path("/usr/lib/postgresql").glob("*/bin/initdb"), *filter(None, [shutil.which("initdb")])]
        require(found, "Debian's postgresql")
        self._bin, self._port = Path(found[0]).resolve().parent, free_port()
        self._directory = Path(tempfile.mkdtemp(prefix="moorage-postgres-"))
        # PostgreSQL refuses to run as root.
        self._as_user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
        if self._as_user:
            os.chown(self._directory, NOBODY, NOBODY)
        (self._directory / "password").write_text(PASSWORD)
        (self._directory / "password").chmod(0o644)
        options = "-D data -U moorage -A scram-sha-256 --pwfile password -E UTF8 --locale C --no-sync"
        command = [self._bin / "initdb", *options.split()]
        subprocess.run(command, cwd=self._directory, check=True, capture_output=True, timeout=120, **self._as_user)
        self.start()
        return self

    def __exit__(self, *_):
        self.send(signal.SIGCONT)
        self.stop()
        shutil.rmtree(self._directory)

    def start(self):
        options = f"-D data -h 127.0.0.1 -p {self._port} -c unix_socket_directories= -c fsync=off"
        command = ["setpriv", "--pdeathsig", "QUIT", self._bin / "postgres", *options.split()]
        self._process = subprocess.Popen(command, cwd=self._directory, stderr=subprocess.DEVNULL, **self._as_user)
        eventually(lambda: self._client("pg_isready").returncode == 0)

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait(60)

    def send(self, number):
        """Signal the server and the processes that it has started."""
        if self._process.poll() is None:
            server = psutil.Process(self._process.pid)
            for process in server, *server.children():
                process.send_signal(number)

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        self._client("createdb", name).check_returncode()
        return f"postgresql://moorage:{PASSWORD}@127.0.0.1:{self._port}/{name}"

    def _client(self, program, *words):
        command = [self._bin / program, "-h", "127.0.0.1", "-p", str(self._port), "-U", "moorage", *words]
        return subprocess.run(command, env={"PGPASSWORD": PASSWORD}, capture_output=True, timeout=120)


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server
