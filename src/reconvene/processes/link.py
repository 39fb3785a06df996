"""The private socket pair between the agent and a process that starts others for it.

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
_HEADER = struct.Struct("!I")


def send(link: socket.socket, message: Message, descriptors: Sequence[int] = ()) -> None:
    body = json.dumps(message).encode()
    frame = _HEADER.pack(len(body)) + body
    sent = socket.send_fds(link, [frame], descriptors) if descriptors else 0
    if sent < len(frame):
        link.sendall(frame[sent:])


def receive(link: socket.socket) -> tuple[Message, list[int]]:
    """Raises EOFError once the other end is gone."""
    try:
        start, descriptors, _, _ = socket.recv_fds(link, _HEADER.size, MAX_DESCRIPTORS)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        (size,) = _HEADER.unpack(start + _read(link, _HEADER.size - len(start)))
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
