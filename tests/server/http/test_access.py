"""Who is answered, and the limits on what they may ask."""

import asyncio
import base64
import gzip
import os
import socket
from contextlib import closing
from unittest.mock import Mock

import click
import pytest
from aiohttp.test_utils import make_mocked_request
from click.testing import CliRunner

from moorage.cli.listen import listen_options
from moorage.model.errors import MoorageError
from moorage.server import app
from moorage.server.api.client import Remote
from moorage.server.http import auth, responses
from moorage.server.http.settings import DriverInfo, Listen
from tests.server.support.harness import Server
from tests.support import require

STATE = ("/", "/jobs", "/static/moorage.css", "/metrics", "/api/v1/jobs", "/ws/v1/partitions", "/debug/fullstatedump")


def status_from_guard(listen, driver, own_address, **headers):
    """Tests listen on loopback alone, so other addresses are tried on the authenticator itself."""
    transport = Mock(get_extra_info=lambda name, default=None: (own_address, 9080) if name == "sockname" else default)
    try:
        asyncio.run(
            auth.Authenticator(listen, driver).check(make_mocked_request("GET", "/", headers, transport=transport))
        )
    except responses.HttpError as error:
        return error.status
    return 200


async def review(token):
    if token == "outage":
        raise MoorageError("no API server")
    return {"reader": "allowed", "stranger": "forbidden"}.get(token, "unknown")


def test_by_default_it_is_on_loopback_checks_the_host_and_sends_no_cors_header(empty):
    assert empty.url.startswith("http://127.0.0.1:")
    for path in STATE:
        reply = empty.request(path, Origin="http://elsewhere.example")
        assert reply.status == 200
        assert not [name for name in reply.headers if name.lower().startswith("access-control")]
        assert empty.request(path, Host="elsewhere.example:9080").status == 403
    assert {empty.request("/", Host=host).status for host in ("localhost:1234", "[::1]:9080", "LOCALHOST")} == {200}
    assert {empty.request("/", Host=host).status for host in ("localhost.example", "[", "")} == {403}
    assert empty.request("/healthz", Host="pod.example").status == 200


@pytest.mark.parametrize(("kind", "status"), [("simulation", 403), ("host", 200)])
def test_other_local_users_see_only_the_metrics_of_a_server_that_is_not_theirs(kind, status):
    require(os.geteuid() == 0, "root")

    def status_for_another_user(server, path):
        os.seteuid(61_001)  # A socket belongs to whoever made it.
        try:
            theirs = socket.socket()
        finally:
            os.seteuid(0)
        with closing(server.connect()) as connection:
            theirs.connect((connection.host, connection.port))
            connection.sock = theirs
            connection.request("GET", path)
            return connection.getresponse().status

    with Server(driver=DriverInfo(kind=kind)) as server:
        for path in STATE:
            assert server.request(path).status == 200
            assert status_for_another_user(server, path) == (200 if path == "/metrics" else status)


def test_another_sites_page_cannot_start_a_preview(empty):
    assert empty.request("/api/v1/previews/config", b"", Sec_Fetch_Site="cross-site").status == 403


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE"])
def test_no_method_changes_anything(busy, method):
    for path in "/api/v1/jobs/sweep", "/ws/v1/config", "/jobs/sweep":
        assert busy.request(path, b"{}", method).status == 405


def test_a_token_file_is_made_and_guards_all_but_the_probes(tmp_path, monkeypatch):
    path, ready = tmp_path / "token", []
    with Server(Listen(port=0, token_file=str(path)), DriverInfo(ready=lambda: bool(ready))) as server:
        token = path.read_text().strip()
        assert path.stat().st_mode & 0o777 == 0o600
        password = "Basic " + base64.b64encode(f"anyone:{token}".encode()).decode()
        for route in STATE:
            assert {server.request(route, Authorization=wrong).status for wrong in ("", "Bearer x", "Bearer é")} == {
                401
            }
            assert {server.request(route, Authorization=right).status for right in (f"Bearer {token}", password)} == {
                200
            }
        assert [server.request(probe).status for probe in ("/healthz", "/readyz")] == [200, 503]
        ready.append(True)
        assert server.request("/readyz").status == 200

        with pytest.raises(MoorageError, match="MOORAGE_TOKEN"):
            Remote(server.url).queues()
        monkeypatch.setenv("MOORAGE_TOKEN", token)
        assert Remote(server.url).queues()[0].path == "root"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_token_file_may_be_saved_with_a_bom_and_crlf(tmp_path, encoding):
    (path := tmp_path / "token").write_text("0123456789abcdef \r\n\r\n", encoding)
    listen = Listen(token_file=str(path))
    assert status_from_guard(listen, DriverInfo(), "127.0.0.1", Authorization="bearer 0123456789abcdef") == 200


@pytest.mark.parametrize("content", [b"", b"short", b"0123456789abcdef\nsecond", "0123456789abcdef".encode("utf-16")])
def test_a_weak_or_unreadable_token_is_refused(tmp_path, content):
    (path := tmp_path / "token").write_bytes(content)
    with pytest.raises(MoorageError, match="one line of at least 16"):
        auth.Authenticator(Listen(token_file=str(path)), DriverInfo())


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.7", "scheduler.example"])
def test_another_address_needs_a_token_or_the_named_opt_out(host):
    with pytest.raises(MoorageError, match=r"--token-file.*--insecure-no-auth"):
        auth.Authenticator(Listen(host), DriverInfo())
    assert status_from_guard(Listen(host, no_auth=True), DriverInfo(), "192.0.2.7", Host="scheduler.example") == 200


def test_in_a_pod_only_port_forwarding_needs_no_token():
    listen, driver = Listen("0.0.0.0"), DriverInfo(kind="kubernetes", authorise=review)
    assert status_from_guard(listen, driver, "127.0.0.1", Host="localhost:9080") == 200
    assert status_from_guard(listen, driver, "::ffff:127.0.0.1", Host="localhost:9080") == 200
    assert status_from_guard(listen, driver, "127.0.0.1", Host="elsewhere.example") == 403
    assert status_from_guard(listen, driver, "192.0.2.7", Host="localhost") == 401
    assert status_from_guard(listen, driver, "192.0.2.7", Authorization="Bearer reader") == 200
    assert status_from_guard(listen, DriverInfo(authorise=review), "127.0.0.1", Host="localhost") == 401


def test_reviews_are_cached_and_rate_limited(monkeypatch):
    reviewed = []

    async def counting(token):
        reviewed.append(token)
        return await review(token)

    monkeypatch.setattr(auth, "time", Mock(monotonic=lambda: 1000.0))
    with Server(Listen(port=0, require_token=True), DriverInfo(kind="kubernetes", authorise=counting)) as server:

        def status(token):
            return server.request("/api/v1/partitions", Authorization=f"Bearer {token}").status

        assert list(map(status, ["reader", "reader", "stranger", "other", "outage"])) == [200, 200, 403, 401, 503]
        assert {status(f"made-up-{n}") for n in range(auth.REVIEWS_PER_SECOND)} == {401, 429}
        assert status("reader") == 200
        assert (reviewed.count("reader"), len(reviewed)) == (1, auth.REVIEWS_PER_SECOND)
        monkeypatch.setattr(auth, "time", Mock(monotonic=lambda: 1060.0))
        assert (status("reader"), reviewed.count("reader")) == (200, 2)


def test_settings_that_look_secret_are_not_shown():
    with Server(driver=DriverInfo(extra=lambda: {"log.level": "INFO", "ldap.bindPassword": "hunter2"})) as server:
        text = server.request("/ws/v1/config").body
    assert b"log.level" in text
    assert b"hunter2" not in text


@pytest.mark.parametrize(
    "path", [b"/jobs/", b"/jobs?search=", b"/api/v1/jobs/", b"/api/v1/jobs?state=", b"/ws/v1/partition/"]
)
@pytest.mark.parametrize("junk", [b"\xff\xfe", b"%ff%00", b"%ED%A0%80", b"%"])
def test_an_address_that_is_not_text_is_no_server_error(empty, path, junk):
    connection = empty.connect()
    connection.send(b"GET %s HTTP/1.1\r\nHost: localhost\r\n\r\n" % (path + junk))
    with connection.sock.makefile("rb") as reply:
        assert reply.readline().split()[1] in (b"200", b"400", b"404")


def test_a_large_body_is_refused(empty):
    assert empty.request("/ws/v1/validate-conf", b"#" * (responses.MAX_BODY_BYTES + 1)).status == 413


def test_a_body_that_never_comes_is_given_up(empty, monkeypatch):
    monkeypatch.setattr(responses, "STALL_SECONDS", 0.05)
    assert empty.request("/ws/v1/validate-conf", b"", Content_Length="10").status == 408


def test_a_small_body_that_unpacks_to_a_large_one_is_refused(empty):
    body = gzip.compress(b"#" * (4 * responses.MAX_BODY_BYTES))
    assert empty.request("/ws/v1/validate-conf", body, Content_Encoding="gzip").status == 413


@pytest.mark.parametrize("begun", [b"", b"GET /jobs HTTP/1.1\r\nHost: loc"])
def test_a_connection_without_a_request_is_closed(monkeypatch, begun):
    monkeypatch.setattr(app, "IDLE_SECONDS", 0.2)
    with Server() as server, closing(server.connect()) as connection:
        connection.send(begun)
        assert connection.sock.recv(1) == b""


def test_open_requests_are_limited_but_probes_are_not(empty, monkeypatch):
    monkeypatch.setattr(app, "MAX_OPEN_REQUESTS", 1)
    stream = empty.connect()
    stream.request("GET", "/ws/v1/events/stream")
    assert stream.getresponse().status == 200
    assert [empty.request(path).status for path in ("/api/v1/jobs", "/healthz")] == [503, 200]


def test_only_the_default_port_gives_way(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(MoorageError, match=f"cannot listen on 127.0.0.1:{port}"):
            Server(Listen(port=port))
        monkeypatch.setattr(app, "DEFAULT_PORT", port)
        with Server(Listen()) as server:
            assert not server.url.endswith(f":{port}")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], Listen("127.0.0.1", None)),
        (["--listen", ":0"], Listen("127.0.0.1", 0)),
        (["--listen", "8000"], Listen("127.0.0.1", 8000)),
        (["--listen", "[::1]:80", "--require-token"], Listen("::1", 80, require_token=True)),
        (["--listen", "0.0.0.0:80", "--insecure-no-auth"], Listen("0.0.0.0", 80, no_auth=True)),
        (["--listen", "localhost"], None),
        (["--listen", "localhost:70000"], None),
        (["--insecure-no-auth", "--token-file", "token"], None),
    ],
)
def test_listen_options(words, expected):
    applied = []
    result = CliRunner().invoke(click.command("serve")(listen_options(lambda listen: applied.append(listen))), words)
    assert (applied, result.exit_code) == (([expected], 0) if expected else ([], 2))
