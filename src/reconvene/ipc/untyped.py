"""Messages on a private socket between two of our processes on one machine.

A message is a four-byte length, which carries any descriptors, and then a JSON object.
"""

import json
import os
import socket
import struct
from collections.abc import Sequence
from typing import Any

MAX_DESCRIPTORS = 8

Message = dict[str, Any]
HEADER = struct.Struct("!I")


class LifelongSocket(socket.socket):
    """A socket that stays open until the process ends, so that a warm worker's exit need not finalize it."""


def frame(message: Message) -> bytes:
    body = json.dumps(message).encode()
    return HEADER.pack(len(body)) + body


def send(link: socket.socket, message: Message, descriptors: Sequence[int] = ()) -> None:
    data = frame(message)
    sent = socket.send_fds(link, [data], descriptors) if descriptors else 0
    if sent < len(data):
        link.sendall(data[sent:])


def receive(link: socket.socket) -> tuple[Message, list[int]]:
    """Raises EOFError once the other end is gone."""
    try:
        start, descriptors, _, _ = socket.recv_fds(link, HEADER.size, MAX_DESCRIPTORS)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        (size,) = HEADER.unpack(start + _read(link, HEADER.size - len(start)))
        return json.loads(_read(link, size)), descriptors
    except ConnectionError:
        raise EOFError from None


def _read(link: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (chunk := link.recv(size - len(data))):
            raise EOFError
        data += chunk
    return data
