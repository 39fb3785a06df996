"""Tells when the frames of chosen functions are entered, and what they yield or return.

From Python 3.12 on that costs other code nothing. Python 3.11 needs a trace or profile function, which
sees every call, so that is set only while a watcher asks for it.
"""

import atexit
import inspect
import opcode
import os
import sys
import threading
import weakref
from types import CodeType, FrameType
from typing import Any, Protocol


class FrameWatcher(Protocol):
    """Is told of the frames of all watched functions, in any thread."""

    def on_enter(self, frame: FrameType, is_new: bool) -> None:
        """Notes that a function is called, or that a generator starts or goes on."""

    def on_value(self, frame: FrameType, value: object) -> None:
        """Notes that a function returns, or that a generator yields."""


_monitoring: Any = getattr(sys, "monitoring", None)
_watchers: weakref.WeakSet[FrameWatcher] = weakref.WeakSet()
_codes: dict[int, CodeType] = {}  # By their ids, as hashing code is slow.
_lock = threading.RLock()
_tool: int | None = None
_thrown: set[int] = set()  # Generators that are being closed, which leave at the `yield` where they stood.


def is_generator(code: CodeType) -> bool:
    """Tells whether this is a generator's code."""
    return bool(code.co_flags & inspect.CO_GENERATOR)


def watch(watcher: FrameWatcher, running: list[FrameType], others: list[CodeType]) -> bool:
    """Tells a watcher of these frames' functions and of others. Returns False if other tools leave no way."""
    with _lock:
        if not (_claim_tool() if _monitoring else _claim_hook(running)):
            return False
        _watchers.add(watcher)
        for code in [*(frame.f_code for frame in running), *others]:
            if _monitoring and id(code) not in _codes:
                events = _monitoring.events
                leaving = events.PY_YIELD if is_generator(code) else events.PY_RETURN
                _monitoring.set_local_events(_tool, code, events.PY_START | events.PY_RESUME | leaving)
            _codes[id(code)] = code
    return True


def release(watcher: FrameWatcher) -> None:
    """Stops reporting frames' calls and results to this watcher."""
    with _lock:
        _watchers.discard(watcher)
        if not _watchers:
            _unhook()


def _claim_tool() -> bool:
    global _tool
    # These two numbers are not set aside for debuggers, coverage, profilers or optimizers.
    if _tool is None and (free := [tool for tool in (4, 3) if _monitoring.get_tool(tool) is None]):
        _tool, events = free[0], _monitoring.events
        _monitoring.use_tool_id(_tool, "reconvene")
        for event, callback in {
            events.PY_START: lambda *_: _entered(_caller(), True),
            events.PY_RESUME: lambda *_: _entered(_caller(), False),
            events.PY_YIELD: lambda _code, _offset, value: _left(_caller(), value),
            events.PY_RETURN: lambda _code, _offset, value: _left(_caller(), value),
        }.items():
            _monitoring.register_callback(_tool, event, callback)
    return _tool is not None


def _claim_hook(running: list[FrameType]) -> bool:
    """Takes the trace function, or the profile function if a debugger or coverage has that."""
    if sys.getprofile() is _hook:
        return True
    if sys.gettrace() in (None, _hook):
        sys.settrace(_hook)
        for frame in running:
            frame.f_trace, frame.f_trace_lines = _hook, False
        return True
    if sys.getprofile() is None:
        sys.setprofile(_hook)
    return sys.getprofile() is _hook


@atexit.register
def _unhook() -> None:
    if sys.gettrace() is _hook:
        sys.settrace(None)
    if sys.getprofile() is _hook:
        sys.setprofile(None)


os.register_at_fork(after_in_child=_unhook)  # It would slow loader workers for good.


def _hook(frame: FrameType, event: str, value: object) -> Any:
    if id(code := frame.f_code) not in _codes or event not in ("call", "return"):
        return None
    # The instruction tells these events from those of an exception that enters or leaves the frame.
    name, argument = opcode.opname[code.co_code[frame.f_lasti]], code.co_code[frame.f_lasti + 1]
    if event == "call":
        if name == "RESUME":
            _entered(frame, argument == 0)
        else:
            _thrown.add(id(frame))
    elif id(frame) in _thrown:
        _thrown.discard(id(frame))
    elif name == ("YIELD_VALUE" if is_generator(code) else "RETURN_VALUE"):
        _left(frame, value)
    return _hook


def _caller() -> FrameType:
    frame = inspect.currentframe()
    assert frame and frame.f_back and frame.f_back.f_back
    return frame.f_back.f_back


def _entered(frame: FrameType, is_new: bool) -> None:
    for watcher in _current_watchers():
        watcher.on_enter(frame, is_new)


def _left(frame: FrameType, value: object) -> None:
    for watcher in _current_watchers():
        watcher.on_value(frame, value)


def _current_watchers() -> list[FrameWatcher]:
    with _lock:
        return list(_watchers)
