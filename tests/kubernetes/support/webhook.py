"""`moorage webhook` as a real process, where the API server looks for it."""

import ssl
from base64 import b64decode

import urllib3

from tests.kubernetes.support.builders import pod
from tests.kubernetes.support.lab import NAMESPACE, Process
from tests.support import MOORAGE

HOST_NAME = f"moorage-webhook.{NAMESPACE}.svc"


def is_called(api):
    """Whether the API server, which caches its registrations, gets answers by now."""
    probe = pod("probe", schedulerName="default-scheduler")
    return api.create("pods", probe, dryRun="All")["spec"]["schedulerName"] == "yunikorn"


class Webhook(Process):
    """The first replica listens at the Service's own address, which is on loopback. Others need another port."""

    def __init__(self, lab, port=9089, **environment):
        self.api, self.port = lab.api, port
        self.host = lab.api.get("services", "moorage-webhook", NAMESPACE)["spec"]["clusterIP"]
        command = [*MOORAGE, "webhook", f"--host={self.host}", f"--port={port}"]
        super().__init__(command, lab.log_path("webhook"), lab.environment | environment)
        lab.track(self)

    def wait_until_called(self):
        self.wait_for(lambda: is_called(self.api))
        return self

    def trusted_authorities(self):
        [hook] = self.api.get("mutatingwebhookconfigurations", "moorage-mutations")["webhooks"]
        return b64decode(hook["clientConfig"].get("caBundle", ""))

    def connect(self, authorities=None):
        """A connection that trusts what the API server trusts, or these certificates."""
        pem = authorities or self.trusted_authorities()
        assert pem, "nothing is published yet"
        tls = ssl.create_default_context(cadata=pem.decode())
        return urllib3.HTTPSConnectionPool(
            self.host, self.port, ssl_context=tls, server_hostname=HOST_NAME, retries=False, timeout=30
        )

    def is_healthy(self, authorities=None):
        return self.connect(authorities).request("GET", "/health").status == 200
