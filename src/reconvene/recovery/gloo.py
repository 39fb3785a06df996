"""Frees a rank that is blocked on its peers.

Gloo has no working abort. But shutting its connected sockets down, from any thread, fails every pending
operation at once. So each Gloo group is built under our eyes, and its sockets are noted by inode, as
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
from torch.distributed import distributed_c10d as c10d

from reconvene import log
from reconvene.console import say
from reconvene.forkserver.store import NO_LINGER
from reconvene.recovery.errors import Interrupted

T = TypeVar("T")

_libc = ctypes.CDLL(None)
_TIMEVAL = struct.Struct("ll")
# The kernel rounds a socket's timeout to its ticks.
_TICK = 0.011
QUIET = 0.01
LONGEST_TRANSFER = 2.0
# Bytes. Gloo never reads a message for an operation that has failed, so we cannot wait for none.
HOLDS_NO_SENDER_UP = 16 * 1024
# Of tcpi_last_data_recv, in milliseconds.
_TCP_INFO = struct.Struct("52xI")
_UNSENT_BYTES = 0x894B


class GlooSockets:
    """The connections of one generation."""

    def __init__(self, changed: threading.Condition) -> None:
        self._changed = changed
        self._sockets: dict[int, int] = {}
        self._held = contextlib.ExitStack()
        self._is_cut = False
        self._has_found_gloo = False

    def connect_store(self, host: str, port: int, timeout: datetime.timedelta) -> dist.Store:
        def build() -> dist.Store:
            return dist.TCPStore(host, port, is_master=False, timeout=timeout)

        return self._build(build, lambda descriptor, _: _peer_port(descriptor) == port)

    def build_gloo(self, build: Callable[[], T], timeout: datetime.timedelta) -> T:
        def is_gloos(descriptor: int, inheritable: bool) -> bool:
            """Another thread may open a socket meanwhile, but not one with both of these marks."""
            has_marks = inheritable and abs(_receive_timeout(descriptor) - timeout.total_seconds()) < _TICK
            self._has_found_gloo |= has_marks
            return has_marks

        def build_with_patient_threads() -> T:
            _stop_preempting()
            return build()

        return self._build(build_with_patient_threads, is_gloos)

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
        with self._changed:
            self._is_cut = True
            sockets, self._sockets = self._sockets, {}
            self._changed.notify_all()
        copies = {self._held.enter_context(_duplicate(*each)): each for each in sockets.items()}
        busy = {copy: original for copy, original in copies.items() if copy is not None}
        give_up = time.monotonic() + LONGEST_TRANSFER
        while busy:
            for copy, original in list(busy.items()):
                if _is_quiet(copy) or not _is_socket(*original) or time.monotonic() > give_up:
                    _libc.shutdown(copy, socket.SHUT_RD)
                    del busy[copy]
            time.sleep(QUIET / 4 if busy else 0)

    def can_cut(self) -> bool:
        """Tells whether Gloo's sockets have been found. If not, one rank says so, once.

        Call it after a collective has succeeded. Until then, a peer's death may have closed them.
        """
        if self._has_found_gloo or dist.get_world_size() == 1:
            return True
        if c10d._get_default_store().add("reconvene/ranks that cannot cut", 1) == 1:
            say(
                "a failure will restart all workers: recovery needs Gloo's sockets, and finds none in this "
                f"group of torch {torch.__version__}; if torchcomms is on, turn it off"
            )
        return False

    def release(self) -> None:
        """Once every peer has left the generation too."""
        self._held.close()

    def _build(self, build: Callable[[], T], is_its: Callable[[int, bool], bool]) -> T:
        """In a thread that can be left behind, since nothing wakes Gloo while it waits to be called."""
        outcome: list[T | Exception] = []

        def work() -> None:
            before, found = set(_sockets().values()), {}
            result: T | Exception
            try:
                result = build()
                for descriptor, inode in _sockets().items():
                    if inode not in before:
                        with log.suppress(OSError), _duplicate(descriptor, inode) as copy:
                            if copy is not None and is_its(copy, os.get_inheritable(descriptor)):
                                found[descriptor] = inode
            except Exception as error:
                result = error.with_traceback(None)
            with self._changed:
                if not self._is_cut:
                    self._sockets |= found
                    outcome.append(result)
                    del result
                    self._changed.notify_all()

        if not self._is_cut:
            threading.Thread(target=work, name="reconvene-connect", daemon=True).start()
        with self._changed:
            self._changed.wait_for(lambda: outcome or self._is_cut)  # The build has its own timeout.
        if not outcome:
            raise Interrupted
        if isinstance(result := outcome.pop(), Exception):
            raise result
        return result


def watch_backends(current: Callable[[], GlooSockets | None]) -> None:
    """Builds backends through the generation's connections from now on, also for the user's groups."""

    def build_gloo(wires: GlooSockets, build: Callable[[], T], keywords: dict[str, Any]) -> T:
        return build() if keywords.get("timeout") is None else wires.build_gloo(build, keywords["timeout"])

    _watch("ProcessGroupGloo", current, build_gloo)
    # From torch 2.15 these serve "nccl", and wait for all ranks as they are built.
    for name in ("ProcessGroupNCCL2", "ProcessGroupNCCLLazy"):
        if hasattr(c10d, name):
            _watch(name, current, lambda wires, build, _: wires.build(build))


def _watch(
    name: str,
    current: Callable[[], GlooSockets | None],
    through: Callable[[GlooSockets, Callable[[], Any], dict[str, Any]], Any],
) -> None:
    real = getattr(c10d, name)

    class Watched(type):
        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            build, wires = functools.partial(real, *arguments, **keywords), current()
            return through(wires, build, keywords) if wires else build()

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

        def __getattr__(cls, name: str) -> Any:
            return getattr(real, name)

    vars(c10d)[name] = Watched(name, (), {})


def reset_gloo_on_close() -> None:
    """For a process that is about to exit. An orderly close would hold each port for another minute."""
    for descriptor in _sockets():
        with log.suppress(OSError):
            is_gloos = os.get_inheritable(descriptor) and _receive_timeout(descriptor) > 0
            if is_gloos and not any(fcntl.ioctl(descriptor, _UNSENT_BYTES, bytes(4))):
                _libc.setsockopt(descriptor, socket.SOL_SOCKET, socket.SO_LINGER, NO_LINGER, len(NO_LINGER))


def _stop_preempting() -> None:
    """For this thread and those that it starts.

    Gloo's reader spins while a sender holds its lock. If waking lets it push that sender off its core, it
    spins for a whole time slice.
    """
    with log.suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _sockets() -> dict[int, int]:
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with log.suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found[descriptor] = status.st_ino
    return found


def _is_socket(descriptor: int, inode: int) -> bool:
    with log.suppress(OSError):
        status = os.fstat(descriptor)
        return stat.S_ISSOCK(status.st_mode) and status.st_ino == inode
    return False


@contextlib.contextmanager
def _duplicate(descriptor: int, inode: int) -> Iterator[int | None]:
    """A descriptor of our own cannot turn into another socket between the check and the use."""
    with contextlib.ExitStack() as cleanup:
        copy = None
        with log.suppress(OSError):
            if _is_socket(
                descriptor, inode
            ):  # Closing the copy of a file would release the user's locks on it.
                cleanup.callback(os.close, candidate := os.dup(descriptor))
                copy = candidate if _is_socket(candidate, inode) else None
        yield copy


# Not through a Python socket object, which could change whether the user's socket blocks.
def _receive_timeout(descriptor: int) -> float:
    value, size = ctypes.create_string_buffer(_TIMEVAL.size), ctypes.c_uint(_TIMEVAL.size)
    _libc.getsockopt(descriptor, socket.SOL_SOCKET, socket.SO_RCVTIMEO, value, ctypes.byref(size))
    seconds, microseconds = _TIMEVAL.unpack(value.raw)
    return float(seconds + microseconds / 1e6)


def _is_quiet(descriptor: int) -> bool:
    info, size = ctypes.create_string_buffer(_TCP_INFO.size), ctypes.c_uint(_TCP_INFO.size)
    _libc.getsockopt(descriptor, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size))
    unread = int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)
    return unread < HOLDS_NO_SENDER_UP and _TCP_INFO.unpack(info.raw)[0] >= 1000 * QUIET


def _peer_port(descriptor: int) -> int | None:
    address, size = ctypes.create_string_buffer(128), ctypes.c_uint(128)
    _libc.getpeername(descriptor, address, ctypes.byref(size))
    (family,) = struct.unpack_from("H", address.raw)
    return int.from_bytes(address.raw[2:4], "big") if family in (socket.AF_INET, socket.AF_INET6) else None
