"""The API server's address and our credentials. Everything here blocks: an exec plugin may run."""

import base64
import os
import ssl
import subprocess
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

import yaml
from msgspec import Struct

from moorage.kubernetes.api.kubeconfig import ClusterEntry, Context, UserEntry, read_context
from moorage.kubernetes.api.login import Login, basic_authorization, gcp_token, oidc_token, run_exec_plugin
from moorage.model.errors import MoorageError

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_AUTH_PROVIDERS = {"oidc": oidc_token, "gcp": gcp_token}


class Credentials(Struct, frozen=True):
    server: str
    tls: ssl.SSLContext
    authorization: str | None
    tls_server_name: str | None
    proxy: str | None
    impersonation: tuple[tuple[str, str], ...]
    """Headers for a kubeconfig's `as` and `as-groups`."""


class CredentialSource:
    """Reads `$KUBECONFIG`, else the pod's service account, else `~/.kube/config`."""

    def __init__(self, kubeconfig: str | None = None, context: str | None = None) -> None:
        self.namespace = "default"
        """That of the context, once it is loaded."""
        self._kubeconfig = kubeconfig or os.environ.get("KUBECONFIG")
        self._context_name = context

    def load(self) -> Credentials:
        """Read everything afresh, so that rotated tokens and certificates are picked up."""
        in_cluster = not (self._kubeconfig or self._context_name) and "KUBERNETES_SERVICE_HOST" in os.environ
        path = self._kubeconfig or str(Path.home() / ".kube" / "config")
        try:
            self._context = context = _service_account() if in_cluster else read_context(path, self._context_name)
            self._login = self._log_in()
            self.namespace = context.namespace or "default"
            cluster, user = context.cluster, context.user
            groups = (("Impersonate-Group", group) for group in user.as_groups or ())
            impersonation = (("Impersonate-User", user.as_user), *groups) if user.as_user else ()
            tls, authorization = self._tls(), self.authorization()
            return Credentials(
                cluster.server, tls, authorization, cluster.tls_server_name, _proxy(cluster), impersonation
            )
        except (yaml.YAMLError, subprocess.SubprocessError, OSError, ValueError, TypeError, KeyError) as error:
            place = "the pod's service account" if in_cluster else path
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise MoorageError(f"{place}: cannot read Kubernetes credentials: {cause}") from None

    def authorization(self) -> str | None:
        """The header's value. A token that is about to expire is renewed."""
        context, user = self._context, self._context.user
        if self._login.is_due:
            self._login = self._log_in()
        if (provider := user.auth_provider) and provider.name in _AUTH_PROVIDERS:
            token: str | None = _AUTH_PROVIDERS[provider.name](context, provider.config or {})
        elif user.token_file and not user.token:
            token = (context.user_file.parent / user.token_file).read_text()
        else:
            token = user.token or self._login.token
        if token:
            return f"Bearer {token.strip()}"
        return basic_authorization(user.username, user.password or "") if user.username else None

    def _log_in(self) -> Login:
        user = self._context.user
        return (
            run_exec_plugin(self._context, user.exec) if user.exec and not (user.token or user.token_file) else Login()
        )

    def _tls(self) -> ssl.SSLContext:
        context, cluster, user = self._context, self._context.cluster, self._context.user
        authority = _pem(cluster.certificate_authority_data, cluster.certificate_authority, context.cluster_file)
        tls = ssl.create_default_context(cadata=authority or None)
        # Python 3.13 demands extensions that the authorities of many working clusters lack, and kubectl does not.
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if cluster.insecure_skip_tls_verify:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        certificate = self._login.client_certificate_data or _pem(
            user.client_certificate_data, user.client_certificate, context.user_file
        )
        if certificate:
            key = self._login.client_key_data or _pem(user.client_key_data, user.client_key, context.user_file)
            # OpenSSL reads a key only from a file. This one is never on a disk.
            with os.fdopen(os.memfd_create("client.pem"), "w") as file:
                print(certificate, key, sep="\n", file=file, flush=True)
                tls.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return tls


def _service_account() -> Context:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    cluster = ClusterEntry(f"https://{f'[{host}]' if ':' in host else host}:{port}", certificate_authority="ca.crt")
    token = SERVICE_ACCOUNT / "token"
    return Context(cluster, token, UserEntry(token_file=token.name), token)


def _pem(data: str | None, path: str | None, kubeconfig: Path) -> str:
    """Only ASCII matters in it, and `cadata` takes nothing else."""
    content = base64.b64decode(data) if data else (kubeconfig.parent / path).read_bytes() if path else b""
    return content.decode("ascii", errors="ignore")


def _proxy(cluster: ClusterEntry) -> str | None:
    address = urlsplit(cluster.server)
    if cluster.proxy_url or urllib.request.proxy_bypass(address.netloc):
        return cluster.proxy_url
    return urllib.request.getproxies().get(address.scheme)
