"""A rank's line to its caller. The rank speaks first, and a message may carry parcels."""

import enum
import functools
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO, TypeVar

from reconvene import log
from reconvene.ipc import untyped
from reconvene.launching import serialization

T = TypeVar("T")

# One clock for the caller and its ranks, out of the reach of tests that fake the time.
now = functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC)


class RankPhase(enum.IntEnum):
    LOADING = enum.auto()
    FORMING = enum.auto()
    SETTING_UP = enum.auto()
    READY = enum.auto()
    """At the barrier before the function."""
    RUNNING = enum.auto()
    RETURNED = enum.auto()
    """At the barrier after it."""
    LEAVING = enum.auto()


def send(line: socket.socket, message: untyped.Message, files: Sequence[BinaryIO] = ()) -> None:
    untyped.send(line, message, [file.fileno() for file in files])


def receive(line: socket.socket) -> tuple[untyped.Message, list[BinaryIO]]:
    message, descriptors = untyped.receive(line)
    return message, [serialization.open(descriptor, "r+b") for descriptor in descriptors]


class CallerConnection:
    """The rank's end. Its waits have no deadline: the caller keeps those."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=self._close_in_child)

    def tell(self, message: untyped.Message, *files: BinaryIO) -> None:
        with self._lock:
            send(self._socket, message, files)

    def call(self, message: untyped.Message, *files: BinaryIO) -> tuple[untyped.Message, list[BinaryIO]]:
        with self._lock:
            self.tell(message, *files)
            return receive(self._socket)

    def ask(self, function: Callable[..., T], *arguments: Any) -> T | None:
        """Has the caller run this. None if it cannot, as when an argument cannot be pickled."""
        with log.suppress(Exception), serialization.pack((function, arguments)) as question:
            for answer in self.call({"ask": True}, question)[1]:
                with answer:
                    result: T = serialization.unpack(answer)
                return result
        return None

    def _close_in_child(self) -> None:
        self._lock = threading.RLock()
        self._socket.close()
