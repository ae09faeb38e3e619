"""Kubeconfig files, read and merged as kubectl does."""

import os
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import Struct, field


class _Entry(Struct, rename="kebab"):
    pass


class ClusterEntry(_Entry):
    server: str
    certificate_authority: str | None = None
    certificate_authority_data: str | None = None
    insecure_skip_tls_verify: bool = False
    tls_server_name: str | None = None
    proxy_url: str | None = None
    extensions: list[dict[str, Any]] | None = None


class Variable(Struct):
    name: str
    value: str


class ExecPlugin(Struct, rename="camel"):
    command: str
    api_version: str
    args: list[str] | None = None
    env: list[Variable] | None = None
    provide_cluster_info: bool = False
    interactive_mode: str = "IfAvailable"
    install_hint: str = ""


class AuthProvider(Struct):
    name: str
    config: dict[str, Any] | None = None


class UserEntry(_Entry):
    token: str | None = None
    token_file: str | None = field(default=None, name="tokenFile")
    client_certificate: str | None = None
    client_certificate_data: str | None = None
    client_key: str | None = None
    client_key_data: str | None = None
    username: str | None = None
    password: str | None = None
    exec: ExecPlugin | None = None
    auth_provider: AuthProvider | None = None
    as_user: str | None = field(default=None, name="as")
    as_groups: list[str] | None = None


class _ContextEntry(_Entry):
    cluster: str
    user: str | None = None
    namespace: str | None = None


class _File(_Entry):
    """Entries are checked only when they are used, so a broken one does not get in the way of the others."""

    current_context: str | None = None
    contexts: list[dict[str, Any]] | None = None
    clusters: list[dict[str, Any]] | None = None
    users: list[dict[str, Any]] | None = None


class Context(Struct):
    """Relative paths in the cluster and in the user start at the directories of their files."""

    cluster: ClusterEntry
    cluster_file: Path
    user: UserEntry
    user_file: Path
    user_name: str | None = None
    namespace: str | None = None


def read_context(paths: str, name: str | None) -> Context:
    """`paths` is like `$KUBECONFIG`, and the first file to set something wins. Raises ValueError or OSError."""
    existing = filter(Path.exists, (Path(path).expanduser().absolute() for path in paths.split(os.pathsep) if path))
    files = {path: msgspec.convert(_read(path) or {}, _File) for path in existing}
    if not files:
        raise ValueError("there is no such file")

    def find(kind: str, wanted: str) -> tuple[object, Path]:
        for path, file in files.items():
            for entry in getattr(file, f"{kind}s") or ():
                if entry.get("name") == wanted:
                    return entry.get(kind) or {}, path
        raise ValueError(f"there is no {kind} named {wanted}")

    if not (name := name or next(filter(None, (file.current_context for file in files.values())), None)):
        raise ValueError("no context is chosen")
    context = msgspec.convert(find("context", name)[0], _ContextEntry)
    cluster, cluster_file = find("cluster", context.cluster)
    user, user_file = find("user", context.user) if context.user else ({}, cluster_file)
    entries = msgspec.convert(cluster, ClusterEntry), cluster_file, msgspec.convert(user, UserEntry), user_file
    return Context(*entries, context.user, context.namespace)


def save_provider_config(context: Context, changes: dict[str, str]) -> None:
    """Write new values into the `auth-provider` of the context's user. Raises OSError."""
    path = context.user_file.resolve()
    content = _read(path)
    user = next(entry for entry in content["users"] if entry.get("name") == context.user_name)
    user["user"]["auth-provider"]["config"] |= changes
    new = path.with_name(f"{path.name}.{os.getpid()}")
    new.touch(0o600)
    new.write_text(yaml.safe_dump(content))
    new.replace(path)


def _read(path: Path) -> Any:
    """From a stream, so that an error names the file and does not quote a line, which may hold a secret."""
    with path.open("rb") as file:
        return yaml.safe_load(file)
