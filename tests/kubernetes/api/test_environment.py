"""Pythons, directories and replies that the lab does not provide."""

import asyncio
import json
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec

from moorage.config.resolvers import GroupResolver
from moorage.kubernetes.api import informer
from moorage.kubernetes.api.credentials import CredentialSource
from moorage.kubernetes.api.objects import Metadata, Pod
from moorage.kubernetes.context.cluster import Cluster
from moorage.kubernetes.context.labels import USER_INFO
from moorage.kubernetes.sync.users import Users


def test_an_authority_needs_no_extension_that_kubectl_does_not_ask_for(tmp_path, monkeypatch):
    def as_in_python_3_13(**_):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    kubeconfig = {
        "current-context": "one",
        "contexts": [{"name": "one", "context": {"cluster": "one", "user": "one"}}],
        "clusters": [{"name": "one", "cluster": {"server": "https://127.0.0.1:1"}}],
        "users": [{"name": "one", "user": {"token": "secret"}}],
    }
    (tmp_path / "config").write_text(json.dumps(kubeconfig))
    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    found = CredentialSource(str(tmp_path / "config")).load()
    assert not found.tls.verify_flags & ssl.VERIFY_X509_STRICT
    assert (found.tls.verify_mode, found.tls.check_hostname) == (ssl.CERT_REQUIRED, True)
    assert found.authorization == "Bearer secret"


def test_a_pod_that_becomes_unreadable_keeps_its_node_until_it_is_deleted():
    pods = informer.Informer(None, "/api/v1/pods", Pod)

    def deliver(kind, version, priority):
        metadata = {"name": "p", "uid": "u", "resourceVersion": version}
        pod = {"metadata": metadata, "spec": {"nodeName": "n1", "priority": priority}}
        pods._apply(informer._Change(kind, msgspec.Raw(json.dumps(pod))))
        return [pod.spec.node_name for pod in pods.items.values()], pods._version

    assert deliver("ADDED", "1", 0) == (["n1"], "1")
    assert deliver("MODIFIED", "2", "high") == (["n1"], "2")
    assert deliver("DELETED", "3", "high") == ([], "3")


def test_a_slow_directory_leaves_the_loop_a_thread_for_its_credentials():
    released = threading.Event()

    async def renew_while_looking_up():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        cluster = Cluster(None)
        cluster.pods.items["p"] = Pod(Metadata("p", annotations={USER_INFO: '{"user": "user1"}'}))
        users, asked = Users(cluster, asyncio.create_task, trust_all=True), threading.Event()
        users.resolver = GroupResolver(lambda user: asked.set() or (released.wait() and ("staff",)))
        looking = asyncio.create_task(users.resolve_all())
        try:
            async with asyncio.timeout(60):
                while not asked.is_set():
                    await asyncio.sleep(0.01)
            await asyncio.wait_for(asyncio.to_thread(released.set), 60)
        finally:
            released.set()
        await looking
        return users.owner(cluster.pods.items["p"]).groups

    assert asyncio.run(renew_while_looking_up()) == ("staff",)
