"""The proxy through which the API server reaches the kubelet, pods and Services, so it never dials their addresses."""

import json
import socketserver
import subprocess
import threading


class EgressProxy(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True

    def __init__(self, directory, guest):
        self.guest = guest
        self.config = directory / "egress.json"
        socket = str(directory / "egress")
        connection = {"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": socket}}}
        kind = {"apiVersion": "apiserver.k8s.io/v1beta1", "kind": "EgressSelectorConfiguration"}
        self.config.write_text(json.dumps(kind | {"egressSelections": [{"name": "cluster", "connection": connection}]}))
        super().__init__(socket, _Tunnel)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def kill(self):
        self.shutdown()
        self.server_close()


class _Tunnel(socketserver.StreamRequestHandler):
    def handle(self):
        _, target, _ = self.rfile.readline().decode().split()
        while self.rfile.readline().strip():
            pass
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        # A webhook that runs on the host listens at its Service's address, which is then on loopback.
        command = (
            ["socat", "-", f"TCP:{target}"] if target.startswith("127.") else [*self.server.guest.ssh, "-W", target]
        )
        subprocess.run(command, stdin=self.connection, stdout=self.connection, stderr=subprocess.DEVNULL)
