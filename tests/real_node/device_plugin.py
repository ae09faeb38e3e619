"""A device plugin for made-up devices. It runs on the host, and socat gives it a socket in the guest."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from tests.real_node.guest import HOST_ADDRESS
from tests.support import eventually

SOCKETS = "/var/lib/kubelet/device-plugins"


def field(number, value):
    """One field of a protobuf message: a number below 128, or fewer bytes than that."""
    if isinstance(value, int):
        return bytes([number << 3, value])
    content = value.encode() if isinstance(value, str) else value
    return bytes([number << 3 | 2, len(content)]) + content


class DevicePlugin:
    """`devices` has the NUMA nodes of each device, by its id."""

    def __init__(self, resource, devices):
        self.resource, self.devices = resource, devices
        methods = {
            "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda request, context: b""),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(self._list_and_watch),
            # The kubelet asks for one container at a time, and these devices need no mounts.
            "Allocate": grpc.unary_unary_rpc_method_handler(lambda request, context: field(1, b"")),
        }
        service = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
        self.server = grpc.server(ThreadPoolExecutor(8), [service])
        self.port = self.server.add_insecure_port("127.0.0.1:0")
        self.server.start()

    def register(self, guest):
        """Call it once a new kubelet is up, as one that starts removes the plugins' sockets."""
        name = self.resource.rpartition("/")[2]
        socket = f"{SOCKETS}/{name}.sock"
        guest.start(name, f"socat UNIX-LISTEN:{socket},fork,unlink-early TCP:{HOST_ADDRESS}:{self.port},nodelay")
        request = field(1, "v1beta1") + field(2, f"{name}.sock") + field(3, self.resource)

        def registered():
            options = [("grpc.enable_http_proxy", 0)]
            with grpc.insecure_channel(f"127.0.0.1:{guest.registration_port}", options) as channel:
                return channel.unary_unary("/v1beta1.Registration/Register")(request, timeout=30) == b""

        eventually(registered, 120, not_yet=(grpc.RpcError,))

    def kill(self):
        self.server.stop(None)

    def _list_and_watch(self, request, context):
        ended = threading.Event()
        context.add_callback(ended.set)
        yield b"".join(
            field(1, field(1, name) + field(2, "Healthy") + field(3, b"".join(field(1, field(1, id)) for id in numa)))
            for name, numa in self.devices.items()
        )
        ended.wait()
