"""How a launch, with its open files, gets from the server to the fork server or to a supervisor that is idle."""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress

LENGTH_BYTES = 4
MAX_DESCRIPTORS = 5

LaunchMessage = tuple[bytes, list[int]]
"""An encoded launch; its run's pipe, a file with its command, and its three streams if it has any."""


def send(channel: socket.socket, launch: bytes, descriptors: Sequence[int]) -> bool:
    """If it fails, the other end has gone or stopped listening, and starts nothing."""
    try:
        socket.send_fds(channel, [len(launch).to_bytes(LENGTH_BYTES)], descriptors)
        channel.sendall(launch)
    except OSError:
        return False
    return True


def receive(channel: socket.socket) -> LaunchMessage | None:
    """None if the channel ends before a whole launch has come."""
    header, descriptors, _, _ = socket.recv_fds(channel, LENGTH_BYTES, MAX_DESCRIPTORS)
    length = int.from_bytes(header)
    body = b""
    # Even with MSG_WAITALL, a read ends early when a supervisor's end sends us a signal.
    while len(body) < length and (piece := channel.recv(length - len(body), socket.MSG_WAITALL)):
        body += piece
    if body and len(body) == length:
        return body, descriptors
    for descriptor in descriptors:
        os.close(descriptor)
    return None


def offer_idle_channel(offers: socket.socket) -> socket.socket:
    """A channel on which a launch may come. It has already ended if the server has gone or has enough offers."""
    near, far = socket.socketpair()
    with far, suppress(OSError):
        socket.send_fds(offers, [b"o"], [far.fileno()])
    return near


def send_to_idle_supervisor(offers: socket.socket, launch: bytes, descriptors: Sequence[int]) -> bool:
    """Whether a supervisor whose offer still stands has taken the launch."""
    with suppress(BlockingIOError):
        while offered := socket.recv_fds(offers, 1, 1)[1]:
            with socket.socket(fileno=offered[0]) as channel:
                if send(channel, launch, descriptors):
                    return True
    return False
