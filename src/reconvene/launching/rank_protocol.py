"""The messages between a rank and its caller. The rank speaks first, and pickles travel as open files."""

import enum
import functools
import os
import socket
import threading
import time
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeVar

from reconvene import log
from reconvene.ipc import framing
from reconvene.launching import serialization

T = TypeVar("T")

# One clock for the caller and its ranks, out of the reach of tests that fake the time.
now = functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC)


class RankPhase(enum.IntEnum):
    """How far a rank has come."""

    LOADING = enum.auto()
    FORMING = enum.auto()
    SETTING_UP = enum.auto()
    READY = enum.auto()
    """It waits at the barrier before the function."""
    RUNNING = enum.auto()
    RETURNED = enum.auto()
    """It waits at the barrier after the function."""
    LEAVING = enum.auto()


@dataclass(frozen=True)
class Reached:
    """The rank has entered a phase. At LOADING it waits for the payload, and at READY to be let through."""

    phase: RankPhase


@dataclass(frozen=True)
class Returned:
    """The function has returned the attached result. A recovery may have changed the rank's number."""

    rank_and_size: tuple[int, int] | None


@dataclass(frozen=True)
class ErrorReport:
    """The rank has raised an exception. Attached are a `Raised` and the exception itself."""


@dataclass(frozen=True)
class FaultDue:
    """The rank has reached the trigger of the fault with this index, and waits."""

    index: int


@dataclass(frozen=True)
class Question:
    """The rank waits for the caller to run the attached function on the attached arguments."""


@dataclass(frozen=True)
class Begin:
    """Lets a rank into the function, with the indices of the faults to watch for."""

    faults: tuple[int, ...] = ()


@dataclass(frozen=True)
class Reply:
    """Ends any other wait of a rank, with the files that it asked for. At either barrier the rank leaves."""


ToCaller = Reached | Returned | ErrorReport | FaultDue | Question
ToRank = Begin | Reply


def send(connection: socket.socket, message: ToCaller | ToRank, files: Sequence[BinaryIO] = ()) -> None:
    """Sends one message with these files."""
    framing.send(connection, message, [file.fileno() for file in files])


def receive(connection: socket.socket, expected: types.UnionType) -> tuple[ToCaller | ToRank, list[BinaryIO]]:
    """Waits for one message, and returns it with its files. Raises EOFError once the other end is gone."""
    message: ToCaller | ToRank
    message, descriptors = framing.receive(connection, expected)
    return message, [serialization.open(descriptor, "r+b") for descriptor in descriptors]


class CallerConnection:
    """A rank's connection to its caller. Its waits have no deadline, as the caller keeps those."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=self._close_in_child)

    def tell(self, message: ToCaller, *files: BinaryIO) -> None:
        """Sends a message that has no answer."""
        with self._lock:
            send(self._socket, message, files)

    def call(self, message: ToCaller, *files: BinaryIO) -> tuple[object, list[BinaryIO]]:
        """Sends a message, and returns the answer with its files."""
        with self._lock:
            self.tell(message, *files)
            return receive(self._socket, ToRank)

    def ask(self, function: Callable[..., T], *arguments: Any) -> T | None:
        """Has the caller run a function. Returns None if it cannot, as when an argument cannot be pickled."""
        with log.suppress(Exception), serialization.pack((function, arguments)) as question:
            for answer in self.call(Question(), question)[1]:
                with answer:
                    result: T = serialization.unpack(answer)
                return result
        return None

    def _close_in_child(self) -> None:
        self._lock = threading.RLock()
        self._socket.close()
