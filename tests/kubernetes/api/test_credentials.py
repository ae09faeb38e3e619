"""Each kind of credential that a kubeconfig can hold. test_connection.py presents them to the real API server."""

import base64
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs

import pytest
import yaml

from moorage.kubernetes.api.credentials import CredentialSource
from moorage.model.errors import MoorageError

EXEC = {"apiVersion": "client.authentication.k8s.io/v1"}
SERVER = "https://127.0.0.1:1"


def kubeconfig(path, user, **cluster):
    content = {
        "current-context": "one",
        "contexts": [{"name": "one", "context": {"cluster": "one", "user": "one"}}],
        "clusters": [{"name": "one", "cluster": {"server": SERVER, **cluster}}],
        "users": [{"name": "one", "user": user}],
    }
    path.write_text(yaml.safe_dump(content))
    return CredentialSource(str(path))


def jwt(expiry):
    return f"header.{base64.urlsafe_b64encode(json.dumps({'exp': expiry}).encode()).decode().rstrip('=')}.signature"


def shell(script, **fields):
    return {"exec": EXEC | {"command": "sh", "args": ["-c", script], **fields}}


def provider(name, **config):
    return {"auth-provider": {"name": name, "config": {key.replace("_", "-"): value for key, value in config.items()}}}


GCP = {
    "cmd_path": "cat",
    "cmd_args": "gcloud.json",
    "token_key": "{.credential.token}",
    "expiry_key": "{.credential.end}",
}
USERS = {
    "none": ({}, None),
    "token": ({"token": "secret\n"}, "Bearer secret"),
    "token file beside the kubeconfig": ({"tokenFile": "token"}, "Bearer filed"),
    "password": ({"username": "user1", "password": "secret"}, "Basic dXNlcjE6c2VjcmV0"),
    "exec plugin": (shell("""echo '{"status": {"token": "'$A'"}}'""", env=[{"name": "A", "value": "b"}]), "Bearer b"),
    "oidc": (provider("oidc", id_token=jwt(2**40), refresh_token="unused"), f"Bearer {jwt(2**40)}"),
    "gcp": (provider("gcp", access_token="kept", expiry="2999-01-01T00:00:00Z", **GCP), "Bearer kept"),
    "gcp, expired": (provider("gcp", access_token="old", expiry="2001-01-01T00:00:00Z", **GCP), "Bearer new"),
}
BROKEN = {
    "plugin fails": (shell("echo log in first >&2; exit 3"), "sh exited with 3: log in first"),
    "plugin is missing": (
        {"exec": EXEC | {"command": "./absent", "installHint": "Ask for it."}},
        "installed. Ask for it.",
    ),
    "plugin says nonsense": (shell("echo '{}'"), "missing required field `status`"),
    "token file is missing": ({"tokenFile": "absent"}, "No such file"),
    "key is no key": ({"client-certificate-data": "YQ==", "client-key-data": "YQ=="}, "PEM"),
    "provider is incomplete": (provider("oidc"), "'idp-issuer-url' is missing"),
    "wrong type": ({"token": ["a"]}, r"\$\.token"),
}


@pytest.mark.parametrize(("user", "header"), USERS.values(), ids=USERS)
def test_each_kind_of_user_gives_its_header(tmp_path, user, header):
    (tmp_path / "token").write_text("filed\n")
    (tmp_path / "gcloud.json").write_text(json.dumps({"credential": {"token": "new", "end": "2999-01-01T00:00:00Z"}}))
    assert kubeconfig(tmp_path / "config", user).load().authorization == header


@pytest.mark.parametrize(("user", "cause"), BROKEN.values(), ids=BROKEN)
def test_a_broken_user_is_an_error_with_its_cause(tmp_path, user, cause):
    with pytest.raises(MoorageError, match=f"config: cannot read Kubernetes credentials: .*{cause}"):
        kubeconfig(tmp_path / "config", user).load()


@pytest.mark.parametrize(("expiry", "runs_again"), [("2001-01-01T00:00:00Z", True), ("2999-01-01T00:00:00Z", False)])
def test_a_plugin_hears_of_its_cluster_and_runs_again_when_its_token_is_due(tmp_path, expiry, runs_again):
    reply = json.dumps({"status": {"token": "secret", "expirationTimestamp": expiry}})
    user = shell(f"echo \"$KUBERNETES_EXEC_INFO\" >info; echo '{reply}'", provideClusterInfo=True)
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}
    source = kubeconfig(tmp_path / "config", user, extensions=[extension])
    source.load()
    info = tmp_path / "info"
    assert json.loads(info.read_text())["spec"]["cluster"] == {"server": SERVER, "config": {"audience": "a"}}
    info.unlink()
    assert (source.authorization(), info.exists()) == ("Bearer secret", runs_again)


def test_an_expired_oidc_token_is_renewed_and_the_new_refresh_token_is_saved(tmp_path):
    asked, fresh = [], jwt(time.time() + 3600)

    class Provider(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer({"token_endpoint": f"{issuer}/token"})

        def do_POST(self):
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            asked.append((form["refresh_token"], self.headers["Authorization"]))
            self.answer({"id_token": fresh, "refresh_token": "second"})

        def answer(self, body):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with HTTPServer(("127.0.0.1", 0), Provider) as server:
        issuer = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        client = {"client_id": "user1", "client_secret": "secret", "idp_issuer_url": issuer}
        source = kubeconfig(tmp_path / "config", provider("oidc", id_token=jwt(1), refresh_token="first", **client))
        assert [source.load().authorization for _ in range(2)] == [f"Bearer {fresh}"] * 2
        server.shutdown()
    assert asked == [(["first"], "Basic dXNlcjE6c2VjcmV0")]
    assert "refresh-token: second" in (tmp_path / "config").read_text()


def test_of_several_files_the_first_to_set_something_wins(tmp_path):
    kubeconfig(tmp_path / "last", {"token": "last"})
    (tmp_path / "home").mkdir()
    (tmp_path / "home/token").write_text("first")
    context = {"name": "mine", "context": {"cluster": "one", "user": "one", "namespace": "team"}}
    first = {
        "current-context": "mine",
        "contexts": [context],
        "users": [{"name": "one", "user": {"tokenFile": "token"}}],
    }
    (tmp_path / "home/first").write_text(json.dumps(first))
    (tmp_path / "empty").touch()
    paths = ":".join(str(tmp_path / name) for name in ("absent", "empty", "home/first", "last"))
    source, other = CredentialSource(paths), CredentialSource(paths, "one")
    assert (source.load().authorization, source.load().server, source.namespace) == ("Bearer first", SERVER, "team")
    assert (other.load().authorization, other.namespace) == ("Bearer first", "default")


def test_the_proxy_is_the_clusters_or_else_the_environments(tmp_path, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:2")
    monkeypatch.setenv("no_proxy", "")
    assert kubeconfig(tmp_path / "config", {}).load().proxy == "http://127.0.0.1:2"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert kubeconfig(tmp_path / "config", {}).load().proxy is None
    assert (
        kubeconfig(tmp_path / "config", {}, **{"proxy-url": "http://127.0.0.1:3"}).load().proxy == "http://127.0.0.1:3"
    )


def test_a_syntax_error_names_its_line_without_showing_it(tmp_path):
    (tmp_path / "config").write_text("users:\n\ttoken: secret\n")
    with pytest.raises(MoorageError, match="line 2") as raised:
        CredentialSource(str(tmp_path / "config")).load()
    assert "secret" not in str(raised.value)
