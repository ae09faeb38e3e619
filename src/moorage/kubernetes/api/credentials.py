"""Where the API server is and who we are to it. Everything here blocks: an exec plugin may run."""

import os
import ssl
from pathlib import Path

import yaml
from msgspec import Struct

from moorage.model.errors import MoorageError

NOT_INSTALLED = "Kubernetes support needs an extra: pip install 'moorage[kubernetes]'"


class Credentials(Struct, frozen=True):
    server: str
    tls: ssl.SSLContext
    authorization: str | None
    tls_server_name: str | None
    proxy: str | None


class CredentialSource:
    """Reads `$KUBECONFIG`, else the pod's service account, else `~/.kube/config`."""

    def __init__(self, kubeconfig: str | None = None, context: str | None = None) -> None:
        self._kubeconfig = kubeconfig or os.environ.get("KUBECONFIG")
        self._context = context

    def load(self) -> Credentials:
        """Read everything afresh, so that rotated tokens and certificates are picked up."""
        try:
            from kubernetes import client, config
        except ImportError:
            raise MoorageError(NOT_INSTALLED) from None

        in_cluster = not self._kubeconfig and "KUBERNETES_SERVICE_HOST" in os.environ
        path = self._kubeconfig or str(Path.home() / ".kube" / "config")
        self._found = found = client.Configuration()
        try:
            if in_cluster:
                config.load_incluster_config(found)  # type: ignore[no-untyped-call]
            else:
                config.load_kube_config(path, self._context, found, persist_config=False)  # type: ignore[no-untyped-call]
            tls = ssl.create_default_context(cafile=found.ssl_ca_cert)
            if found.cert_file:
                tls.load_cert_chain(found.cert_file, found.key_file)
        except (config.ConfigException, yaml.YAMLError, OSError, ValueError, TypeError, AttributeError) as error:
            place = "the pod's service account" if in_cluster else path
            raise MoorageError(f"{place}: cannot read Kubernetes credentials: {error}") from None
        # Python 3.13 demands extensions that the authorities of many working clusters lack, and kubectl does not.
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if not found.verify_ssl:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        return Credentials(found.host, tls, self.authorization(), found.tls_server_name, found.proxy)

    def authorization(self) -> str | None:
        """The header's value. The library renews a token that is about to expire."""
        header: str | None = self._found.auth_settings().get("BearerToken", {}).get("value")
        return header and header.strip()
