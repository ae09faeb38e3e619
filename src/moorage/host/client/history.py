"""Asks this machine's server about its history."""

from moorage.host.api import protocol
from moorage.host.api.paths import socket_dir
from moorage.host.client.local import LocalBackend
from moorage.model.history import TracePart, TraceQuery, UsageQuery, UsageReport


class LocalHistory:
    def __init__(self) -> None:
        self._backend = LocalBackend(socket_dir(), start_server=True)

    def usage(self, query: UsageQuery) -> UsageReport:
        return self._backend.call(protocol.GetUsage(query), UsageReport)

    def trace(self, query: TraceQuery) -> TracePart:
        return self._backend.call(protocol.GetTrace(query), TracePart)
