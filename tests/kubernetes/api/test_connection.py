"""Credentials, lists and watches, against the real API server."""

import asyncio
import base64
import json
import sys
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from moorage.kubernetes.api import informer
from moorage.kubernetes.api.client import Client
from moorage.kubernetes.api.credentials import CredentialSource
from moorage.kubernetes.api.objects import Node, Object, Pod
from moorage.kubernetes.api.retry import ApiError
from tests.kubernetes.support.builders import node, pod
from tests.kubernetes.support.faults import Relay, refusal
from tests.kubernetes.support.helpers import create_all, ready
from tests.kubernetes.support.lab import eventually
from tests.kubernetes.support.webhook import Webhook
from tests.support import moorage

NAMESPACE = "/api/v1/namespaces/default"


def connected(kubeconfig, work):
    async def run():
        async with Client(CredentialSource(str(kubeconfig))) as client:
            return await work(client)

    return asyncio.run(run())


def until(probe):
    return asyncio.to_thread(eventually, probe)


@pytest.mark.parametrize("kind", ["token file", "exec plugin"])
def test_a_replaced_token_is_picked_up(lab, tmp_path, kind):
    token = tmp_path / "token"
    token.write_text("expired")
    reply = "{'apiVersion': 'client.authentication.k8s.io/v1', 'kind': 'ExecCredential', 'status': {'token': token}}"
    script = f"import json; token = open({str(token)!r}).read(); print(json.dumps({reply}))"
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": sys.executable, "args": ["-c", script]}
    kubeconfig = lab.write_kubeconfig(
        "rotating", {"tokenFile": str(token)} if kind == "token file" else {"exec": plugin}
    )

    async def work(client):
        with pytest.raises(ApiError, match="Unauthorized"):
            await client.get(NAMESPACE, Object)
        token.write_text(lab.api.token)
        return await client.get(NAMESPACE, Object)

    assert connected(kubeconfig, work).key == "default"


def test_a_kubeconfig_may_act_as_another_user(lab):
    kubeconfig = lab.write_kubeconfig("acting", {"token": lab.api.token, "as": "user1", "as-groups": ["a", "b"]})
    path = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
    user = json.loads(connected(kubeconfig, lambda client: client.request("POST", path, {})))["status"]["userInfo"]
    assert (user["username"], user["groups"][:2]) == ("user1", ["a", "b"])


def test_in_a_pod_the_service_account_is_used_and_its_token_may_rotate(lab, tmp_path, monkeypatch):
    token = tmp_path / "token"
    token.write_text("expired")
    (tmp_path / "ca.crt").symlink_to(lab.authority)
    monkeypatch.setattr("moorage.kubernetes.api.credentials.SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(lab.port))
    monkeypatch.delenv("KUBECONFIG", raising=False)

    async def work(client):
        token.write_text(lab.token("moorage"))
        return await client.get(NAMESPACE, Object)

    assert connected("", work).key == "default"


def test_a_client_certificate_and_a_compacted_watch(lab, api, tmp_path):
    """Both need other flags of the API server, so they share its restarts."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=user1,O=system:masters")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    pem = serialization.Encoding.PEM
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(pem)
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (tmp_path / "authority").write_bytes(certificate)
    fields = {"client-certificate-data": certificate, "client-key-data": private}
    kubeconfig = lab.write_kubeconfig("certified", {field: base64.b64encode(v).decode() for field, v in fields.items()})
    lab.restart_apiserver(f"--client-ca-file={tmp_path / 'authority'}", "--watch-cache=false")
    (tmp_path / "key").write_bytes(private)
    status = {"clientCertificateData": certificate.decode(), "clientKeyData": private.decode()}
    plugin = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": "echo",
        "args": [json.dumps({"status": status})],
    }
    files = {"client-certificate": str(tmp_path / "authority"), "client-key": str(tmp_path / "key")}
    others = lab.write_kubeconfig("files", files), lab.write_kubeconfig("plugin", {"exec": plugin})
    for name in "kept", "removed", "replaced":
        api.create("nodes", node(name))
    changes = []

    async def work(client):
        nodes = informer.Informer(client, "/api/v1/nodes", Node)
        await nodes.load()
        nodes.handlers.append(lambda old, new: changes.append((old and old.key, new and new.key)))
        api.delete("nodes", "removed")
        api.delete("nodes", "replaced")
        api.create("nodes", node("replaced"))
        lab.snapshot.compact()
        following = asyncio.create_task(nodes.run())
        await until(lambda: len(changes) == 3)
        following.cancel()

    try:
        connected(kubeconfig, work)
        assert [connected(other, lambda client: client.get(NAMESPACE, Object)).key for other in others] == [
            "default"
        ] * 2
    finally:
        lab.restart_apiserver()
    assert changes == [("removed", None), ("replaced", None), (None, "replaced")]


def test_lists_are_paged_and_a_dropped_watch_resumes_without_a_list(lab, api, monkeypatch):
    monkeypatch.setattr(informer, "PAGE_SIZE", 4)
    create_all(api, "pods", [pod(f"p{n}") for n in range(10)])

    async def work(client):
        pods = informer.Informer(client, "/api/v1/pods", Pod)
        following = asyncio.create_task(pods.run())
        await until(lambda: relay.count("GET", "/pods") == 4)
        api.create("pods", pod("large", annotations={"filler": "x" * 250_000}))
        await until(lambda: len(pods.items) == 11)
        relay.drop_watches()
        api.delete("pods", "p0")
        await until(lambda: len(pods.items) == 10)
        following.cancel()

    with Relay(lab) as relay:
        connected(relay.kubeconfig, work)
    assert relay.count("GET", "/pods") == 5


def test_overload_and_server_errors_are_tried_again(lab):
    refusals = [refusal(503), refusal(429, **{"Retry-After": "0"})]

    async def fault(request, forward):
        return refusals.pop() if refusals else await forward()

    with Relay(lab) as relay:
        relay.fault = fault
        assert connected(relay.kubeconfig, lambda client: client.get(NAMESPACE, Object)).key == "default"
    assert len(relay.requests) == 3


@pytest.mark.parametrize("content", [None, "a: [", json.dumps({"current-context": "gone", "contexts": []}), "words"])
def test_an_unusable_kubeconfig_is_named(tmp_path, content):
    path = tmp_path / "config"
    if content:
        path.write_text(content)
    finished = moorage("snapshot", "--kubeconfig", path)
    assert finished.returncode == 1
    assert finished.stderr.startswith(f"Error: {path}: cannot read Kubernetes credentials")


def test_a_missing_permission_ends_the_server_with_the_cause(lab):
    kubeconfig = lab.write_kubeconfig("powerless", {"token": lab.token("default", "default")})
    scheduler = lab.start_scheduler(KUBECONFIG=str(kubeconfig))
    assert scheduler.popen.wait(60) == 1
    assert 'cannot get resource "leases"' in scheduler.log()
    assert "Traceback" not in scheduler.log()


@pytest.mark.without_webhook
def test_the_scheduler_and_the_webhook_say_that_the_server_is_silent_and_outlast_it(lab):
    with Relay(lab) as relay:
        is_silent = True

        async def fault(request, forward):
            while is_silent:
                await asyncio.sleep(0.05)
            return await forward()

        relay.fault = fault
        scheduler, webhook = relay.start_scheduler(), Webhook(lab, KUBECONFIG=str(relay.kubeconfig))
        for process in scheduler, webhook:
            process.wait_for(lambda process=process: "does not answer: a request is still waiting" in process.log(), 50)
        is_silent = False
        assert "answers again" in ready(scheduler).log()
        assert "answers again" in webhook.wait_until_called().log()


@pytest.mark.without_webhook
def test_a_refused_connection_is_logged_once_with_the_address(lab):
    with Relay(lab) as relay:
        pass
    scheduler = relay.start_scheduler()
    scheduler.wait_for(lambda: "the API server at http://127.0.0.1:" in scheduler.log(), 50)
    assert scheduler.log().count("does not answer") == 1
