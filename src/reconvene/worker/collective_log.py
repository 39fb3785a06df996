"""Notes each collective that a worker begins in its status file, so that unequal ones can be named later.

torch's flight recorder cannot serve. It has no Gloo before 2.8 and no roots, and only a process that can
still run Python can dump it, whereas Gloo aborts the rank that gets too large a message.

Collectives are numbered by their backend's own count, which also has those that are made in C++.
"""

import functools
import linecache
import os
import sys
import threading
import weakref
import zlib
from types import FrameType
from typing import Any

from reconvene import log
from reconvene._compat import tracebacks
from reconvene._compat.torch import collectives
from reconvene._compat.torch.collectives import Hook, Signature
from reconvene.constants import DDP_BACKWARD, DESTRUCTION, RECEIVE
from reconvene.diagnosis import frames
from reconvene.ipc import status_file

MAX_CACHED = 4096
OUR_THREADS = "reconvene-"
MAX_PLACE, MAX_MEMBERS = 100, 48

_is_library = functools.lru_cache(MAX_CACHED)(frames.is_library)


class _Channel:
    """One backend of one group. It holds neither, as that would keep their connections open."""

    def __init__(self, group: Any, backend: Any) -> None:
        self.ranks = collectives.ranks_of(group)
        # Groups that were split from one may share their name.
        identity = zlib.crc32(f"{self.ranks}{_own_world()}".encode())
        self.name = f"{group.group_name}/{identity:x}/{backend.name()}"
        self.members = _written(self.ranks)
        self.uneven = 0
        """How much of the backend's count stems from operations that not all ranks make."""


_channels: weakref.WeakKeyDictionary[Any, dict[Any, _Channel]] = weakref.WeakKeyDictionary()
_file: status_file.StatusFile | None = None


@functools.cache
def watch() -> None:
    """Hooks into torch.distributed, which has been imported. The log begins with the first group."""
    if not collectives.can_watch():
        return
    collectives.hook_method("__init__", _begin)
    for name, operation in collectives.METHODS.items():
        collectives.hook_method(name, _noting(operation))
    for name, operation in collectives.FUNCTIONS.items():
        collectives.hook_function(name, _noting(operation))
    for name in collectives.UNEVEN_METHODS:
        collectives.hook_method(name, _discounting(-1), _discounting(1))
    collectives.hook_method("recv", _note_receive)
    collectives.hook_backward(_note_backward)
    collectives.hook_destruction(_note_destruction)
    collectives.hide_from_compiler()
    os.register_at_fork(after_in_child=_end)


def _own_world() -> str:
    """Returns a mark of this worker's own if its world lacks some of the job's workers, as in a sweep."""
    size = os.environ.get("WORLD_SIZE", "")
    is_apart = size.isdecimal() and sys.modules["torch.distributed"].get_world_size() < int(size)
    return os.environ.get("RANK", "") if is_apart else ""


def _written(ranks: list[int]) -> str:
    """Returns a group's ranks as `Collective.members` has them."""
    first, *rest = ranks = sorted(ranks)
    steady = range(first, ranks[-1] + 1, rest[0] - first if rest else 1)
    text = (
        f"{steady.start}:{steady.stop}:{steady.step}" if list(steady) == ranks else ",".join(map(str, ranks))
    )
    return text if len(text) <= MAX_MEMBERS else ""


def _begin(*_: object) -> None:
    """Empties the log for a new default group, since names and numbers then begin again."""
    global _file
    if not sys.modules["torch.distributed"].is_initialized():
        own = status_file.own()
        _file = own if own and own.forget_collectives() else None


def _end() -> None:
    global _file
    _file = None


def _noting(operation: Signature) -> Hook:
    _, tensor_at, options_at, _ = operation

    def note(group: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if _file is None:
            return
        try:
            given = (*arguments, *keywords.values()) if keywords else arguments
            if tensor_at is None:
                device, shape, dtype = getattr(given[0], "device", None) if given else None, None, None
            else:
                tensor = given[tensor_at]
                tensor = tensor[0] if isinstance(tensor, list) else tensor
                device, shape, dtype = tensor.device, tensor.shape, tensor.dtype
            root = None if options_at is None else getattr(given[options_at], "rootRank", given[options_at])
            channel, count = _channel(group, device)
            facts = _facts(channel, operation, device, shape, dtype, root)
            if place := _place():
                _file.note_collective(count - channel.uneven, facts + place)
        except Exception as error:  # The call itself says what is wrong with its arguments.
            log.swallowed(error)

    return note


def _discounting(sign: int) -> Hook:
    """Returns the hook for before or after an operation that is not to count."""

    def discount(group: Any, arguments: tuple[Any, ...], _: object) -> None:
        if _file is None:
            return
        try:
            first = arguments[0] if arguments else None
            device = first[0].device if isinstance(first, list) else first if hasattr(first, "type") else None
            channel, count = _channel(group, device)
            channel.uneven += sign * count
        except Exception as error:
            log.swallowed(error)

    return discount


def _note_backward(group: Any, device: Any) -> None:
    if _file:
        with log.suppress(Exception):
            channel, count = _channel(group, device)
            facts = _facts(channel, Signature(DDP_BACKWARD, None), device, None, None, None)
            _file.note_collective(count - channel.uneven, facts + _place())


def _note_receive(*_: object) -> None:
    """Notes a call that is compared with no other, but in which Gloo aborts if the message is too large."""
    if _file and (place := _place()):
        _file.note_collective(0, f"{RECEIVE}\t\t{RECEIVE}\t\t\t\t\t".encode() + place)


def _note_destruction() -> None:
    if _file:
        _file.note_collective(0, f"\t\t{DESTRUCTION}\t\t\t\t\t".encode() + _place())


def _channel(group: Any, device: Any) -> tuple[_Channel, int]:
    """Returns the channel that serves this device, by default the CPU, and its backend's count."""
    device = device or _cpu()
    backend = collectives.backend_of(group, device)
    by_device = _channels.get(group) or _channels.setdefault(group, {})
    if (channel := by_device.get(device)) is None:
        new = _Channel(group, backend)  # Gloo serves several devices, with one count.
        channel = by_device[device] = next((old for old in by_device.values() if old.name == new.name), new)
    return channel, collectives.operations_so_far(backend)


@functools.cache
def _cpu() -> Any:
    return sys.modules["torch"].device("cpu")


@functools.lru_cache(MAX_CACHED)
def _facts(channel: _Channel, operation: Signature, device: Any, shape: Any, dtype: Any, root: Any) -> bytes:
    """Returns the fields of a `membership.collectives.Collective` up to its place, each with a tab."""
    is_even = shape is not None and (operation.is_even_on is None or device.type in operation.is_even_on)
    fields = (
        channel.name,
        channel.members,
        operation.name,
        "" if dtype is None else str(dtype).removeprefix("torch."),
        shape.numel() if is_even else "",
        list(shape) if is_even else "",
        "" if root is None else channel.ranks[root],
    )
    return "".join(f"{field}\t" for field in fields).encode()


def _place() -> bytes:
    """Returns the innermost line of the user's own code, or nothing for a call that is not to be noted."""
    caller = tracebacks.frame(3)
    frame: FrameType | None = caller
    if caller.f_code.co_name == collectives.STANDS_IN_FOR_DDP:
        return b""
    while frame and _is_library(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:  # All is a library's, as in a thread or an installed program.
        frame = caller
        while frame.f_back and _is_torchs(frame.f_code.co_filename):
            frame = frame.f_back
        if threading.current_thread().name.startswith(OUR_THREADS):
            return b""  # They would displace the script's.
    error = sys.exception()
    handled = type(error).__name__ if isinstance(error, Exception) else ""
    return _line(frame.f_code.co_filename, frame.f_lineno, handled)


@functools.lru_cache(MAX_CACHED)
def _is_torchs(file: str) -> bool:
    return "/torch/" in file


@functools.lru_cache(MAX_CACHED)
def _line(file: str, number: int, handled: str) -> bytes:
    place = f"{os.path.basename(file)}:{number}"[-MAX_PLACE:]
    if handled:
        place += f" (while handling {handled})"
    return f"{place}\t{linecache.getline(file, number or 0).strip()}".encode(errors="replace")
