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
    """With neither a function nor a time, it is just before the rank's own function."""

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
        return self.after if self.before is None else self.before

    def watched(self) -> object:
        """What a profiler sees of the function, under any name and through any decorator."""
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
    name: str
    rank: int
    moment: Trigger
    signal: int | None
    seconds: float
    """How long the rank is held."""

    def __str__(self) -> str:
        return f"the {self.name} of rank {self.rank} {self.moment}"


def kill(
    rank: int,
    *,
    before: Function | None = None,
    after: Function | None = None,
    call: int = 1,
    at: float | None = None,
    signal: int = signals.SIGKILL,
) -> Fault:
    """Sends the rank a signal before or after a call of a function, or `at` seconds into the run."""
    return Fault("kill", rank, _moment(before, after, call, at), signals.Signals(signal), 0)


def freeze(
    rank: int,
    seconds: float | None = None,
    *,
    before: Function | None = None,
    after: Function | None = None,
    call: int = 1,
    at: float | None = None,
) -> Fault:
    """Stops all of the rank's threads, for good unless `seconds` is given. Its connections stay open."""
    seconds = math.inf if seconds is None else _check_seconds("seconds", seconds)
    return Fault("freeze", rank, _moment(before, after, call, at), signals.SIGSTOP, seconds)


def delay(
    rank: int, seconds: float, *, before: Function | None = None, after: Function | None = None, call: int = 1
) -> Fault:
    """Holds up the one thread that has reached the moment."""
    return Fault("delay", rank, _moment(before, after, call, None), None, _check_seconds("seconds", seconds))


def arm(faults: Mapping[int, Fault], strike: Callable[[int], object]) -> None:
    """In a rank. A profiler watches for the moments, until the last has come."""
    waiting = collections.defaultdict(list)
    calls: collections.Counter[tuple[str, int]] = collections.Counter()
    for number, fault in faults.items():
        if fault.moment.function:
            event = "call" if fault.moment.before else "return"
            waiting[event, id(fault.moment.watched())].append(number)
        elif fault.moment.at is None:
            strike(number)

    def watch(frame: types.FrameType, event: str, builtin: object) -> None:
        key = (event[2:], id(builtin)) if event.startswith("c_") else (event, id(frame.f_code))
        if numbers := waiting.get(key):
            calls[key] += 1
            for number in [each for each in numbers if faults[each].moment.call == calls[key]]:
                numbers.remove(number)
                if not any(waiting.values()):
                    disarm()
                strike(number)

    if waiting:
        threading.setprofile(watch)
        sys.setprofile(watch)


def disarm() -> None:
    threading.setprofile(None)
    sys.setprofile(None)


def _moment(before: Function | None, after: Function | None, call: int, at: float | None) -> Trigger:
    """A method stands for its function, on whichever object."""
    return Trigger(getattr(before, "__func__", before), getattr(after, "__func__", after), call, at)


def _check_seconds(name: str, value: object) -> float:
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ValueError(f"{name}={value!r}: expected a number of seconds")
    return value
