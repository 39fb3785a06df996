"""Faults to inject into a group: what strikes which rank, and when."""

import collections
import inspect
import math
import signal as signals
import sys
import threading
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Function = Callable[..., Any]


@dataclass(frozen=True)
class Trigger:
    """When a fault strikes. With neither a function nor a time, that is just before the rank's function."""

    before: Function | None = None
    after: Function | None = None
    call: int = 1
    at: float | None = None

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.before, self.after, self.at)) > 1:
            raise TypeError("a fault has one moment: give before=, after= or at=")
        if self.at is not None:
            _check_seconds("at", self.at)
        if self.function is not None:
            self.watched()
        elif self.call != 1:
            raise TypeError("call= counts the calls of the function in before= or after=")
        if not isinstance(self.call, int) or self.call < 1:
            raise ValueError(f"call={self.call!r}: calls are counted from 1")

    @property
    def function(self) -> Function | None:
        """Returns the function whose calls are counted, if any."""
        return self.after if self.before is None else self.before

    def watched(self) -> object:
        """Returns what a profiler sees of the function, under any name and through any decorator."""
        function = inspect.unwrap(self.function)  # type: ignore[arg-type]
        if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise TypeError(
                f"{function.__qualname__} is entered at each step, so choose a plain function in it"
            )
        if isinstance(function, types.FunctionType):
            return function.__code__
        if inspect.isbuiltin(function):
            return function
        hint = "; for a time, use at=" if isinstance(self.function, int | float) else ""
        raise TypeError(f"before= and after= take a function or a Python method, not {self.function!r}{hint}")

    def __str__(self) -> str:
        if self.function is None:
            return "at the start" if self.at is None else f"at {self.at:g} s"
        return f"{'before' if self.before else 'after'} call {self.call} of {self.function.__qualname__}"


@dataclass(frozen=True)
class Fault:
    """A signal or a delay that is to strike one rank."""

    name: str
    rank: int
    trigger: Trigger
    signal: int | None
    seconds: float
    """How long the rank is held."""

    def __str__(self) -> str:
        return f"the {self.name} of rank {self.rank} {self.trigger}"


def kill(
    rank: int,
    *,
    before: Function | None = None,
    after: Function | None = None,
    call: int = 1,
    at: float | None = None,
    signal: int = signals.SIGKILL,
) -> Fault:
    """Returns a fault for `faults=` that sends a rank a signal, by default just before its function.

    Each fault strikes once, so a replacement is spared, and a fault that never strikes is an error. With
    `max_restarts`, the job recovers as under `reconvene run`. Without it, the other ranks just continue, and
    the killed rank's result is None. Watching for a function slows the rank's Python code until then.

    Args:
        rank: The rank to strike.
        before: A function or Python method. The fault strikes as the rank enters it.
        after: A function or Python method. The fault strikes as the rank leaves it.
        call: Which call of that function in the rank's process, counted from 1.
        at: Seconds after the start of the rank's function, in place of `before` and `after`.
        signal: The signal to send.

    Raises:
        TypeError: More than one moment is given, or a function that cannot be watched.
        ValueError: `call`, `at` or `signal` is out of range.
    """
    return Fault("kill", rank, _trigger(before, after, call, at), signals.Signals(signal), 0)


def freeze(
    rank: int,
    seconds: float | None = None,
    *,
    before: Function | None = None,
    after: Function | None = None,
    call: int = 1,
    at: float | None = None,
) -> Fault:
    """Returns a fault that stops all of a rank's threads, for good unless `seconds` is given.

    The rank's connections stay open. The other arguments and the errors are those of `kill`.
    """
    seconds = math.inf if seconds is None else _check_seconds("seconds", seconds)
    return Fault("freeze", rank, _trigger(before, after, call, at), signals.SIGSTOP, seconds)


def delay(
    rank: int, seconds: float, *, before: Function | None = None, after: Function | None = None, call: int = 1
) -> Fault:
    """Returns a fault that holds up, for `seconds`, the one thread that has reached the moment.

    The other arguments and the errors are those of `kill`.
    """
    return Fault("delay", rank, _trigger(before, after, call, None), None, _check_seconds("seconds", seconds))


def arm(faults: Mapping[int, Fault], strike: Callable[[int], object]) -> None:
    """Has a profiler in a rank call `strike` with each fault's index at its trigger, up to the last one."""
    waiting = collections.defaultdict(list)
    calls: collections.Counter[tuple[str, int]] = collections.Counter()
    for number, fault in faults.items():
        if fault.trigger.function:
            event = "call" if fault.trigger.before else "return"
            waiting[event, id(fault.trigger.watched())].append(number)
        elif fault.trigger.at is None:
            strike(number)

    def watch(frame: types.FrameType, event: str, builtin: object) -> None:
        key = (event[2:], id(builtin)) if event.startswith("c_") else (event, id(frame.f_code))
        if numbers := waiting.get(key):
            calls[key] += 1
            for number in [each for each in numbers if faults[each].trigger.call == calls[key]]:
                numbers.remove(number)
                if not any(waiting.values()):
                    disarm()
                strike(number)

    if waiting:
        threading.setprofile(watch)
        sys.setprofile(watch)


def disarm() -> None:
    """Stops watching for triggers."""
    threading.setprofile(None)
    sys.setprofile(None)


def _trigger(before: Function | None, after: Function | None, call: int, at: float | None) -> Trigger:
    """Returns a trigger in which a method stands for its function, on whichever object."""
    return Trigger(getattr(before, "__func__", before), getattr(after, "__func__", after), call, at)


def _check_seconds(name: str, value: object) -> float:
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ValueError(f"{name}={value!r}: expected a number of seconds")
    return value
