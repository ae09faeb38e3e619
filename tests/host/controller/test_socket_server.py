import json
import resource
import socket
from contextlib import ExitStack, suppress

import pytest

from moorage.host.api.jobs import MAX_TASKS
from moorage.host.api.paths import socket_address
from moorage.host.api.protocol import MAX_CALL_BYTES
from moorage.host.controller.driver import MAX_UNFINISHED_TASKS_PER_USER
from moorage.host.controller.socket_server import MAX_CONNECTIONS_PER_USER
from moorage.model.errors import MoorageError


def connect(server):
    connection = socket.socket(socket.AF_UNIX)
    with socket_address(server.state) as address:
        connection.connect(address)
    return connection


@pytest.mark.parametrize(
    ("line", "error_text"),
    [
        (b"\xff\x00 nonsense\n", "cannot read this request"),
        (b'{"type": "FromANewerVersion"}\n', "is it of another version"),
        (b'{"job": ' + b"[" * 100_000 + b"\n", "cannot read this request"),
        (b'{"type": "Why", "job": 1e30}\n', "cannot read this request"),
        (b" " * (MAX_CALL_BYTES + 1), "at most 16,777,216 bytes"),
    ],
    ids=["bytes", "version", "nesting", "number", "size"],
)
def test_a_bad_call_gets_an_error_and_harms_nobody(host, line, error_text):
    with connect(host) as connection:
        with suppress(ConnectionError):
            connection.sendall(line)
        assert error_text in json.loads(connection.recv(4096))["error"]
    assert host.client.server_info().pid == host.process.pid


def test_a_user_has_only_so_many_connections(server):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    server.start()
    with ExitStack() as stack:
        for _ in range(MAX_CONNECTIONS_PER_USER):
            stack.enter_context(connect(server))
        with pytest.raises(MoorageError, match="at most 2,000 connections"):
            server.client.server_info()


def test_a_user_has_only_so_many_unfinished_tasks(server):
    first = server.start().hold("gate")
    for _ in range(MAX_UNFINISHED_TASKS_PER_USER // MAX_TASKS - 1):
        server.submit("true", count=MAX_TASKS, after=[first])
    with pytest.raises(MoorageError, match="at most 1,000,000 tasks"):
        server.submit("true", count=MAX_TASKS, after=[first])


def test_a_word_with_a_null_in_it_fails_only_its_job(host):
    assert "cannot run the program" in host.client.wait(host.client.submit(["echo", "a\0b"]).id).reason
