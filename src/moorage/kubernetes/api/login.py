"""Short-lived credentials: from an exec plugin, or from the `oidc` or `gcp` auth provider. Everything here blocks."""

import base64
import contextlib
import json
import math
import os
import ssl
import subprocess
import time
import urllib.request
from datetime import datetime
from functools import reduce
from typing import Any
from urllib.parse import quote, urlencode

import msgspec
from msgspec import Struct

from moorage.kubernetes.api.kubeconfig import Context, ExecPlugin, save_provider_config

RENEW_SECONDS = 120
"""So long before they expire. The client looks once a minute."""
PROVIDER_SECONDS = 30
PLUGIN_SECONDS = 600
"""Enough for a login in a browser."""


class Login(Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: datetime | None = None

    @property
    def is_due(self) -> bool:
        return _is_due(self.expiration_timestamp.timestamp() if self.expiration_timestamp else math.inf)


class _ExecCredential(Struct):
    status: Login


class _Discovery(Struct):
    token_endpoint: str


class _Tokens(Struct):
    id_token: str
    refresh_token: str | None = None


class _Claims(Struct):
    exp: float = math.inf


def run_exec_plugin(context: Context, plugin: ExecPlugin) -> Login:
    is_interactive = plugin.interactive_mode != "Never" and os.isatty(0)
    spec: dict[str, object] = {"interactive": is_interactive}
    if plugin.provide_cluster_info:
        cluster = {key: value for key, value in msgspec.to_builtins(context.cluster).items() if value}
        extensions = {each.get("name"): each.get("extension") for each in cluster.pop("extensions", ())}
        spec["cluster"] = cluster | {"config": extensions.get("client.authentication.k8s.io/exec")}
    info = json.dumps({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec})
    environment = {each.name: each.value for each in plugin.env or ()} | {"KUBERNETES_EXEC_INFO": info}
    try:
        output = _run([plugin.command, *(plugin.args or ())], context, environment, is_interactive)
    except FileNotFoundError:
        raise ValueError(f"the exec plugin {plugin.command} is not installed. {plugin.install_hint}".strip()) from None
    return msgspec.json.decode(output, type=_ExecCredential).status


def oidc_token(context: Context, config: dict[str, Any]) -> str:
    """The id token in `config`, which is renewed there if it is due."""
    token = str(config.get("id-token", ""))
    if token and not (config.get("refresh-token") and _is_due(_expiry_of(token))):
        return token
    authority = config.get("idp-certificate-authority")
    tls = ssl.create_default_context(
        cafile=authority and context.user_file.parent / authority,
        cadata=base64.b64decode(config.get("idp-certificate-authority-data", "")).decode() or None,
    )

    def fetch(request: urllib.request.Request | str) -> bytes:
        with urllib.request.urlopen(request, timeout=PROVIDER_SECONDS, context=tls) as response:
            return bytes(response.read())

    discovery = fetch(f"{config['idp-issuer-url'].rstrip('/')}/.well-known/openid-configuration")
    form = {"grant_type": "refresh_token", "refresh_token": config["refresh-token"], "client_id": config["client-id"]}
    secret = config.get("client-secret")
    headers = {"Authorization": basic_authorization(quote(config["client-id"]), quote(secret))} if secret else {}
    endpoint = msgspec.json.decode(discovery, type=_Discovery).token_endpoint
    tokens = msgspec.json.decode(
        fetch(urllib.request.Request(endpoint, urlencode(form).encode(), headers)), type=_Tokens
    )
    changes = {"id-token": tokens.id_token, "refresh-token": tokens.refresh_token or config["refresh-token"]}
    config |= changes
    # A provider may accept each refresh token only once, and kubectl needs the new one too. The file may be read-only.
    with contextlib.suppress(OSError):
        save_provider_config(context, changes)
    return tokens.id_token


def gcp_token(context: Context, config: dict[str, Any]) -> str:
    """The access token in `config`, which is renewed there by its `cmd-path` if it is due."""
    expiry = datetime.fromisoformat(str(config["expiry"])).timestamp() if config.get("expiry") else math.inf
    if not config.get("access-token") or _is_due(expiry):
        words = (
            [config["cmd-path"], *config["cmd-args"].split()] if "cmd-args" in config else config["cmd-path"].split()
        )
        reply = json.loads(_run(words, context, {}, is_interactive=False))
        paths = {
            "access-token": config.get("token-key", "{.access_token}"),
            "expiry": config.get("expiry-key", "{.token_expiry}"),
        }
        for name, path in paths.items():
            config[name] = reduce(lambda found, key: found[key], path.strip("{.}").split("."), reply)
    return str(config["access-token"])


def basic_authorization(user: str, password: str) -> str:
    return f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"


def _is_due(expiry: float) -> bool:
    return time.time() > expiry - RENEW_SECONDS


def _expiry_of(token: str) -> float:
    claims = token.partition(".")[2].partition(".")[0]
    return msgspec.json.decode(base64.urlsafe_b64decode(claims + "=="), type=_Claims).exp


def _run(words: list[str], context: Context, environment: dict[str, str], is_interactive: bool) -> bytes:
    finished = subprocess.run(
        words,
        cwd=context.user_file.parent,
        env=os.environ | environment,
        stdin=None if is_interactive else subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=None if is_interactive else subprocess.PIPE,
        timeout=PLUGIN_SECONDS,
    )
    if finished.returncode:
        said = (finished.stderr or b"").decode(errors="replace").strip()
        raise ValueError(f"{words[0]} exited with {finished.returncode}: {said}".removesuffix(": "))
    return finished.stdout
