"""Frees a rank that is blocked on its peers, by cutting the sockets of Gloo and of the store.

Gloo has no working abort. But shutting its connected sockets down, from any thread, fails every pending
operation at once. So each Gloo group is built through this module, which notes its sockets by inode, as
descriptor numbers get reused. Its listening socket is left alone: Gloo aborts the process if that fails.

Gloo loses an operation, which then never ends, if its connection fails in the middle of a message or on a
write. So we shut only the reading side, only when it is quiet, and keep the socket open for the peer's sake.
"""

import contextlib
import ctypes
import datetime
import fcntl
import functools
import os
import select
import socket
import stat
import struct
import sys
import termios
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from reconvene import log
from reconvene._compat.torch import c10d
from reconvene._compat.torch.gloo import has_gloos_marks, intercept_backends, introduction
from reconvene.console import say
from reconvene.forkserver.store import NO_LINGER
from reconvene.recovery.errors import Interrupted
from reconvene.worker import threads

T = TypeVar("T")

_libc = ctypes.CDLL(None)
_TIMEVAL = struct.Struct("ll")
# Seconds without new data after which a connection is between messages, and the longest wait for that.
QUIET = 0.01
LONGEST_TRANSFER = 2.0
# Fewer unread bytes than this block no sender. It is not 0, as Gloo never reads a failed operation's message.
MAX_UNREAD = 16 * 1024
# Of the kernel's `struct tcp_info`, this reads only `tcpi_last_data_recv`, which is in milliseconds.
_TCP_INFO = struct.Struct("52xI")
# A build that still runs so long after a cut is taken to wait for a call.
BUILD_PATIENCE = 1.0
# The seconds between probes of an idle connection, and how many may go unanswered, which is Linux's most.
PROBE_EVERY, MAX_PROBES = 10, 127
_FLAG = struct.Struct("i")
_UNSENT_BYTES = 0x894B  # The ioctl SIOCOUTQNSD, for which Python has no name.


class GlooSockets:
    """The connections of one generation, which any thread can cut."""

    def __init__(self, changed: threading.Condition) -> None:
        self._changed = changed
        self._sockets: dict[int, int] = {}
        self._held = contextlib.ExitStack()
        self._is_cut = False
        self._has_found_gloo = False

    def connect_store(self, host: str, port: int, timeout: datetime.timedelta) -> dist.Store:
        """Returns a new client of the store. Raises Interrupted after a cut, as `build` does too."""

        def build() -> dist.Store:
            return dist.TCPStore(host, port, is_master=False, timeout=timeout)

        return self._build(build, lambda descriptor, _: _peer_port(descriptor) == port)

    def build_gloo(self, build: Callable[[], T], timeout: datetime.timedelta) -> T:
        """Builds a Gloo backend that has this timeout, and notes its sockets."""

        def is_its_socket(descriptor: int, is_inheritable: bool) -> bool:
            # Another thread may open a socket meanwhile, but not one with both of these marks.
            has_marks = has_gloos_marks(is_inheritable, _receive_timeout(descriptor), timeout)
            self._has_found_gloo |= has_marks
            return has_marks

        def build_without_preempting() -> T:
            _stop_preempting()
            return build()

        return self._build(build_without_preempting, is_its_socket, is_gloos=True)

    def build(self, build: Callable[[], T]) -> T:
        """Builds something whose sockets are not ours to cut. A cut only ends the wait for it."""
        return self._build(build, lambda *_: False)

    def has_hung_up(self) -> bool:
        """Tells whether the other end has closed one of the connections."""
        closed = select.poll()
        for descriptor in list(self._sockets):
            closed.register(descriptor, select.POLLRDHUP)
        return bool(closed.poll(0))

    def cut(self) -> None:
        """Fails every pending operation and every build, and keeps the sockets open until `release`."""
        with self._changed:
            self._is_cut = True
            sockets, self._sockets = self._sockets, {}
            self._changed.notify_all()
        copies = {self._held.enter_context(_duplicate(*each)): each for each in sockets.items()}
        busy = {copy: original for copy, original in copies.items() if copy is not None}
        give_up = time.monotonic() + LONGEST_TRANSFER
        while busy:
            for copy, (descriptor, inode) in list(busy.items()):
                if _is_quiet(copy) or _inode(descriptor) != inode or time.monotonic() > give_up:
                    _libc.shutdown(copy, socket.SHUT_RD)
                    del busy[copy]
            if busy:
                time.sleep(QUIET / 4)

    def can_abort(self) -> bool:
        """Tells whether Gloo's sockets have been found. If not, one rank says so, once.

        Call it after a collective has succeeded. Until then, a peer's death may have closed them.
        """
        if self._has_found_gloo or dist.get_world_size() == 1:
            return True
        if c10d.default_store().add("reconvene/ranks that cannot cut", 1) == 1:
            say(
                "a failure will restart all workers: recovery needs Gloo's sockets, and finds none in this "
                f"group of torch {torch.__version__}; if torchcomms is on, turn it off"
            )
        return False

    def release(self) -> None:
        """Closes the sockets that were cut. Call it once every peer has left the generation too."""
        self._held.close()

    def _build(
        self, build: Callable[[], T], is_its_socket: Callable[[int, bool], bool], *, is_gloos: bool = False
    ) -> T:
        """Builds in a thread that can be left behind, as a cut does not end Gloo's wait for a call."""
        outcome: list[T | Exception] = []
        before = set(_sockets().values())

        def work() -> None:
            found = {}
            result: T | Exception
            try:
                result = build()
                for descriptor, inode in _sockets().items():
                    if inode not in before:
                        with log.suppress(OSError), _duplicate(descriptor, inode) as copy:
                            if copy is not None and is_its_socket(copy, os.get_inheritable(descriptor)):
                                found[descriptor] = inode
                                _keep_alive(copy)
            except Exception as error:
                result = error.with_traceback(None)
            with self._changed:
                if not self._is_cut:
                    self._sockets |= found
                    outcome.append(result)
                    del result
                    self._changed.notify_all()

        if self._is_cut:
            raise Interrupted
        builder = threading.Thread(target=work, name="reconvene-connect", daemon=True)
        builder.start()
        with self._changed:
            self._changed.wait_for(lambda: outcome or self._is_cut)  # The build has its own timeout.
        if not outcome:
            if is_gloos:
                opened = {each: inode for each, inode in _sockets().items() if inode not in before}
                size = int(os.environ.get("WORLD_SIZE", 0))
                threads.start_thread("reconvene-release", functools.partial(_release, builder, opened, size))
            raise Interrupted
        if isinstance(result := outcome.pop(), Exception):
            raise result
        return result


def watch_backends(current: Callable[[], GlooSockets | None]) -> None:
    """Builds backends through the generation's connections from now on, also for the user's groups."""

    def build_through_sockets(build: Callable[[], T], timeout: datetime.timedelta | None) -> T:
        if not (sockets := current()):
            return build()
        return sockets.build(build) if timeout is None else sockets.build_gloo(build, timeout)

    intercept_backends(build_through_sockets)


def reset_gloo_on_close() -> None:
    """Has Gloo's sockets reset as the process exits, since an orderly close holds each port for a minute."""
    for descriptor in _sockets():
        with log.suppress(OSError):
            is_gloos = os.get_inheritable(descriptor) and _receive_timeout(descriptor) > 0
            if is_gloos and not any(fcntl.ioctl(descriptor, _UNSENT_BYTES, bytes(4))):
                _libc.setsockopt(descriptor, socket.SOL_SOCKET, socket.SO_LINGER, NO_LINGER, len(NO_LINGER))


def _release(builder: threading.Thread, sockets: dict[int, int], world_size: int) -> None:
    """Calls a build that has been left behind in the name of every rank. It has opened these sockets.

    It would otherwise keep its threads and its sockets for five times the group's timeout.
    """
    builder.join(BUILD_PATIENCE)
    for descriptor, inode in sockets.items():
        with log.suppress(OSError):
            if not (listener := _gloos_listener(descriptor, inode)):
                continue
            family, address = listener
            for rank in range(world_size):
                if builder.is_alive():
                    with socket.socket(family) as call:
                        call.settimeout(BUILD_PATIENCE)
                        call.connect(address)
                        call.sendall(introduction(rank))


def _gloos_listener(descriptor: int, inode: int) -> tuple[int, Any] | None:
    """Returns the family and the address of a socket, if it listens and is inheritable, as Gloo's is."""
    with _duplicate(descriptor, inode) as copy:
        if copy is None or not os.get_inheritable(descriptor):
            return None
        if not _option(copy, socket.SOL_SOCKET, socket.SO_ACCEPTCONN, _FLAG)[0]:
            return None
        # Declared as non-blocking, it is left as it is whatever the script's default timeout.
        with socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=os.dup(copy)) as listener:
            return listener.family, listener.getsockname()


def _keep_alive(descriptor: int) -> None:
    """Has the kernel probe a connection while it is idle.

    A firewall may reset only the sender's end. The receiver would then wait for the group's whole timeout.
    """
    for level, name, value in (
        (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, PROBE_EVERY),
        (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, PROBE_EVERY),
        (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, MAX_PROBES),
        (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    ):
        _libc.setsockopt(descriptor, level, name, _FLAG.pack(value), _FLAG.size)


def _stop_preempting() -> None:
    """Keeps this thread, and those that it starts, from pushing others off their cores as they wake.

    Gloo's reader spins while a sender holds its lock. If waking lets it push that sender off its core, it
    spins for a whole time slice.
    """
    with log.suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _sockets() -> dict[int, int]:
    """Returns the inode of each of this process's sockets, by descriptor."""
    with os.scandir("/proc/self/fd") as entries:  # Its own descriptor is among them, and so stays open.
        inodes = {int(entry.name): _inode(int(entry.name)) for entry in entries}
    return {descriptor: inode for descriptor, inode in inodes.items() if inode is not None}


def _inode(descriptor: int) -> int | None:
    """Returns a socket's inode, or None if the descriptor is closed or no socket."""
    with log.suppress(OSError):
        status = os.fstat(descriptor)
        return status.st_ino if stat.S_ISSOCK(status.st_mode) else None
    return None


@contextlib.contextmanager
def _duplicate(descriptor: int, inode: int) -> Iterator[int | None]:
    """Yields a copy of the descriptor if it still is that socket. A copy cannot turn into another socket."""
    with contextlib.ExitStack() as cleanup:
        copy = None
        with log.suppress(OSError):
            if _inode(descriptor) == inode:  # Closing the copy of a file would release the user's locks.
                cleanup.callback(os.close, candidate := os.dup(descriptor))
                copy = candidate if _inode(candidate) == inode else None
        yield copy


def _option(descriptor: int, level: int, name: int, layout: struct.Struct) -> tuple[int, ...]:
    """Reads a socket's option without a Python socket object, which could change whether it blocks."""
    value, size = ctypes.create_string_buffer(layout.size), ctypes.c_uint(layout.size)
    _libc.getsockopt(descriptor, level, name, value, ctypes.byref(size))
    return layout.unpack(value.raw)


def _receive_timeout(descriptor: int) -> float:
    seconds, microseconds = _option(descriptor, socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMEVAL)
    return seconds + microseconds / 1e6


def _is_quiet(descriptor: int) -> bool:
    (since_last_data,) = _option(descriptor, socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO)
    unread = int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)
    return unread < MAX_UNREAD and since_last_data >= 1000 * QUIET


def _peer_port(descriptor: int) -> int | None:
    address, size = ctypes.create_string_buffer(128), ctypes.c_uint(128)
    _libc.getpeername(descriptor, address, ctypes.byref(size))
    (family,) = struct.unpack_from("H", address.raw)
    return int.from_bytes(address.raw[2:4], "big") if family in (socket.AF_INET, socket.AF_INET6) else None
