"""Finds this user's kept fork servers, to take one for a launch, to list them or to stop them."""

import contextlib
import hashlib
import os
import re
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from reconvene import log
from reconvene._compat import linux
from reconvene.ipc import framing, kept_folder
from reconvene.ipc.spawn_protocol import ServerOffer, Take, Taken

# Each holds a few hundred megabytes.
MAX_KEPT = 4
ANSWER_DEADLINE = 2.0
KILL_DEADLINE = 10.0
POLL = 0.005
_NAME = re.compile(r"([0-9a-f]{16})-\d+")


class NoKeptServer(Exception):
    """Says why a launch has no kept fork server."""


@dataclass(frozen=True)
class KeptServer:
    """A reaper that holds a fork server, with what it has said of that, or None if it did not answer."""

    name: str
    pid: int
    offer: ServerOffer | None


@dataclass(frozen=True)
class Handover:
    """The connections to a kept reaper and to its fork server, and the file that lists its folders."""

    reaper: socket.socket
    reaper_pid: int
    server: socket.socket
    server_pid: int
    folders: int


def key_of(argv_prefix: Sequence[str], folder: str) -> str:
    """Returns a name for what Python has fixed for good in a fork server: its script, and its folder."""
    return hashlib.sha256(ascii([sys.executable, *argv_prefix, folder]).encode()).hexdigest()[:16]


def take(key: str, inherited: Mapping[str, str]) -> Handover:
    """Takes the fork server with this key away from all other launches. Raises NoKeptServer."""
    with log.suppress(OSError), _folder() as folder:  # The job's end says what is wrong with the folder.
        for name in _newest_first(folder):
            if name.startswith(key) and (connection := _call(folder, name)):
                with connection:
                    return _take(folder, name, connection, inherited)
    raise NoKeptServer("none is kept for this script in this directory")


def listed() -> list[KeptServer]:
    """Returns all that are kept, the newest first. Raises UnsafeFolder."""
    found = []
    with log.suppress(FileNotFoundError), _folder() as folder:
        for name in _newest_first(folder):
            if connection := _call(folder, name):
                with connection:
                    offer = None
                    with log.suppress(EOFError, OSError, ValueError):
                        offer = framing.receive(connection, ServerOffer)[0]
                    found.append(KeptServer(name, linux.process_behind(connection)[0], offer))
    return found


def stop(is_meant: Callable[[KeptServer], bool]) -> list[KeptServer]:
    """Ends the chosen ones, waits until they are gone, and returns them. Raises UnsafeFolder."""
    stopped = []
    for server in filter(is_meant, listed()):
        pids = [server.pid, *([server.offer.kept.server_pid] if server.offer and server.pid else [])]
        processes = [each for each in map(linux.process_identity, pids) if each]
        with log.suppress(FileNotFoundError), _folder() as folder:
            if _stop(folder, server.name):
                wait_until_ended(processes, KILL_DEADLINE)
                stopped.append(server)
    return stopped


def make_room() -> None:
    """Ends each that has a newer one for the same script, and the oldest of more than `MAX_KEPT`."""
    keys: set[str] = set()
    with log.suppress(OSError), _folder() as folder:
        for name in _newest_first(folder):
            key = name.partition("-")[0]
            if key in keys or len(keys) == MAX_KEPT:
                _stop(folder, name)
            elif connection := _call(folder, name):
                connection.close()
                keys.add(key)


def wait_until_ended(processes: Sequence[str], deadline: float) -> None:
    """Waits for processes that are no children of this one, each named by its `process_identity`."""
    give_up = time.monotonic() + deadline
    while not all(map(linux.has_ended, processes)) and time.monotonic() < give_up:
        time.sleep(POLL)


def _take(folder: int, name: str, connection: socket.socket, inherited: Mapping[str, str]) -> Handover:
    try:
        kept = framing.receive(connection, ServerOffer)[0].kept
        for what, value in inherited.items():
            if kept.inherited.get(what) != value:
                raise NoKeptServer(f"{what} changed since the kept one started")
        framing.send(connection, Take())
        _, (server, folders) = framing.receive(connection, Taken)
    except TimeoutError:
        _stop(folder, name)
        raise NoKeptServer(f"the kept one did not answer in {ANSWER_DEADLINE:g} s") from None
    except (EOFError, ConnectionError):
        raise NoKeptServer("the kept one has just ended, or another launch has taken it") from None
    except ValueError:
        raise NoKeptServer("the kept one is of another release") from None
    pid = linux.process_behind(connection)[0]
    return Handover(connection.dup(), pid, socket.socket(fileno=server), kept.server_pid, folders)


@contextlib.contextmanager
def _folder() -> Iterator[int]:
    descriptor = kept_folder.open_folder(make=False)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _newest_first(folder: int) -> list[str]:
    """Returns the sockets' names, in an order on which two launches that end at once agree."""
    made = {}
    for name in filter(_NAME.fullmatch, os.listdir(folder)):
        with log.suppress(FileNotFoundError):
            made[name] = os.stat(name, dir_fd=folder).st_mtime_ns
    return sorted(made, key=lambda name: (made[name], name), reverse=True)


def _call(folder: int, name: str) -> socket.socket | None:
    """Returns a connection if this user listens there. It removes the socket of one that was killed."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(ANSWER_DEADLINE)
    try:
        connection.connect(kept_folder.address(folder, name))
        if linux.process_behind(connection)[1] == os.geteuid():
            return connection
    except (ConnectionRefusedError, BlockingIOError) as error:  # The second: it has long taken no call.
        log.swallowed(error)
        with log.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)
    except OSError as error:
        log.swallowed(error)
    connection.close()
    return None


def _stop(folder: int, name: str) -> bool:
    """Ends a kept reaper, also a frozen one, unless a launch has just taken it. Tells whether it has."""
    if not (connection := _call(folder, name)):
        return False
    with connection, log.suppress(OSError):
        os.unlink(name, dir_fd=folder)  # The reaper does so too before it serves a launch, and one succeeds.
        # Without a pid it is in another namespace, and ends once it misses its socket.
        if pid := linux.process_behind(connection)[0]:
            os.killpg(os.getpgid(pid), signal.SIGKILL)  # With its shell. The kernel kills the fork server.
        return True
    return False
