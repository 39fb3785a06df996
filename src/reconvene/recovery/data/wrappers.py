"""Follows batches through the wrappers around a loader, so that one counts only when the script has it.

A wrapper is a generator or an iterator object that is on the stack when the loader is read. What it yields
or returns is watched. If it has read one batch since it last did so, it hands on one. Otherwise it may read
ahead, or group or drop batches, and the value tells which. Code that runs inside a wrapper has all that the
wrapper has read, and so has the script once the wrapper has ended.
"""

import functools
import inspect
import threading
from types import CodeType, FrameType
from typing import Any

from reconvene.console import say
from reconvene.recovery.data import frame_events, matching
from reconvene.recovery.data.steps import Step
from reconvene.recovery.errors import RecoveryError

_NEXT = ("__next__", "next")
# An iterator object reads in these methods, or in what they call.
_METHODS = frozenset({*_NEXT, "__init__", "__iter__", "reset"})
# Of more batches than this in a row only the first and the last are kept, as the reader may be training.
MOST_HELD = 16

_Key = tuple[int, object]
_say_once = functools.cache(say)


class _Wrapper:
    """One generator or iterator object between the loader and the script. It refers to neither."""

    def __init__(self, key: _Key, name: str, handed_on: Step, earlier: list[tuple[Any, Step]]) -> None:
        self.key: _Key | None = key
        self.name = name
        self.is_running = True
        """Whether it has been entered and has handed nothing on since, as also when it has ended."""
        self.handed_on = handed_on
        self.held: list[tuple[Any, Step]] = []
        self.is_outdated = False
        """Whether it holds batches from before a rollback."""
        self.doubt = ""
        self._earlier = earlier  # It may have been made with the batch that was read just before it.
        self._passed_over: list[Any] = []
        self._has_just_passed_over = False
        self._reads = 0

    @property
    def may_have_more(self) -> bool:
        """Whether it might hand on a batch without reading one."""
        return bool(self.held) or self.is_outdated or self._has_just_passed_over

    def receive(self, batch: object, step: Step) -> None:
        self._reads += 1
        if self._reads > MOST_HELD:
            del self.held[1:]
        self.held.append((batch, step))

    def hand_on(self, value: object, has_ended: bool) -> None:
        earlier, reads, self._earlier, self._reads = self._earlier, self._reads, [], 0
        self._has_just_passed_over = False
        if self.is_outdated:
            self.doubt = f"{self.name} has read ahead, and hands on a batch from before the rollback"
        candidates = earlier + self.held
        batches = [batch for batch, _ in candidates]
        if self._passed_over:
            found = matching.by_identity(value, self._passed_over + batches)
            if found is not None and found < len(self._passed_over):
                self.doubt = f"{self.name} hands batches on in another order"
        if not self.held:
            return
        index = 0 if len(batches) == 1 else matching.by_identity(value, batches)
        if index is None and (earlier or reads != 1):  # It waits for a GPU, so it is not for every step.
            index = matching.by_content(value, batches)
        if index is None and (reads == 1 or (has_ended and not reads)):
            index = len(earlier)
        if reads > MOST_HELD:
            if index == len(earlier):
                self.doubt = f"{self.name} reads more than {MOST_HELD} batches at once"
            index = len(batches) - 1
        if index is None and reads and matching.merges(value, batches[len(earlier) :]):
            index = len(batches) - 1
        if index is None:
            self.doubt = f"{self.name} has read {len(self.held)} batches, and hands on none of them as it was"
            index = len(batches) - 1
        if passed := batches[len(earlier) : index]:
            self._passed_over = [batch for batch in passed if matching.by_identity(value, [batch]) is None]
            self._has_just_passed_over = bool(self._passed_over)
        self.handed_on, self.held = candidates[index][1], candidates[index + 1 :]


class Wrappers:
    """Knows the last step that has been read from a loader, and the last one that the script has got."""

    def __init__(self, step: Step) -> None:
        self.latest = step
        self._chain: list[_Wrapper] = []  # The innermost is first.
        self._last_read: list[tuple[Any, Step]] = []
        self._thread: threading.Thread | None = None
        self._has_ended = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(Wrappers(self.used))

    @property
    def used(self) -> Step:
        """The last step that has reached the code that is running."""
        return next((each.handed_on for each in reversed(self._chain) if not each.is_running), self.latest)

    def surely_used(self) -> Step:
        """Returns `used`. Raises RecoveryError if that is only a guess."""
        if self._thread not in (None, threading.current_thread(), threading.main_thread()):
            raise uncountable("the loader is read in another thread")
        for wrapper in self._chain:
            if wrapper.doubt and not wrapper.is_running:
                raise uncountable(wrapper.doubt)
        return self.used

    def begin_pass(self) -> None:
        """Takes back what a wrapper still holds that the script has left, as by `break`."""
        if self.used is not self.latest or not all(each.is_running for each in self._chain):
            self.latest, self._chain = self.used, []
        self._chain = [each for each in self._chain if not (each.is_outdated or each.doubt)]
        self._last_read = []

    def move_to(self, step: Step) -> None:
        """Goes to another place in the data."""
        self.latest, self._last_read, self._thread, self._has_ended = step, [], None, False
        for wrapper in self._chain:
            wrapper.is_outdated |= bool(wrapper.held) and not wrapper.is_running
            wrapper.handed_on, wrapper.held, wrapper.doubt = step, [], ""
        self._release_if_idle()

    def note_batch(self, batch: object, step: Step) -> None:
        """Notes that the loader is about to yield a batch."""
        self._find_chain()
        self.latest, self._last_read, self._has_ended = step, [(batch, step)], False
        if self._chain:
            self._chain[0].receive(batch, step)

    def note_end(self, step: Step) -> None:
        """Notes that the loader is about to end its pass."""
        self._find_chain()
        self.latest, self._last_read, self._has_ended = step, [], True
        self._release_if_idle()

    def on_enter(self, frame: FrameType, is_new: bool) -> None:
        """Notes that a wrapper is asked for a batch."""
        if (index := self._index_of(frame)) is None:
            return
        if is_new and frame_events.is_generator(frame.f_code):
            self._chain[index].key = None  # This is another generator at the same address.
        elif _hands_on(frame.f_code):
            self._chain[index].is_running = True
            if self._has_ended:  # A wrapper that now ends hands on no value, after which to look again.
                self._release_if_idle()

    def on_value(self, frame: FrameType, value: object) -> None:
        """Notes that a wrapper hands a value on."""
        if (index := self._index_of(frame)) is None:
            return
        wrapper, code = self._chain[index], frame.f_code
        if not _hands_on(code):
            is_nested = any(key == wrapper.key for key, _ in _wrappers_from(frame.f_back))
            wrapper.is_running = wrapper.is_running and is_nested
            return
        has_said_end = self._has_ended and not frame_events.is_generator(code) and matching.is_nothing(value)
        if wrapper.is_running and not has_said_end:
            wrapper.is_running = False
            wrapper.hand_on(value, self._has_ended)
            if outer := self._chain[index + 1 : index + 2]:
                if outer[0].is_running:
                    outer[0].receive(value, wrapper.handed_on)
                else:
                    del self._chain[index + 1 :]  # The value goes to someone else.
        self._release_if_idle()

    def _index_of(self, frame: FrameType) -> int | None:
        key = _key_of(frame)
        return next((index for index, each in enumerate(self._chain) if key and each.key == key), None)

    def _find_chain(self) -> None:
        self._thread = threading.current_thread()
        known = {each.key: each for each in self._chain}
        chain: dict[_Key, _Wrapper] = {}
        codes: list[CodeType] = []
        step, earlier = self.latest, self._last_read
        found = _wrappers_from(inspect.currentframe())
        for key, frame in found:
            if key not in chain:
                chain[key] = known.get(key) or _Wrapper(key, _name_of(frame, key), step, earlier)
                chain[key].is_running, step, earlier = True, chain[key].handed_on, []
            codes += _next_methods(key[1])
        self._chain = list(chain.values())
        if not found:
            frame_events.release(self)
        elif not frame_events.watch(self, [frame for _, frame in found], codes):
            _say_once(
                f"other tools hold all of Python's hooks, so ElasticLoader cannot see whether "
                f"{self._chain[0].name} reads ahead; if it does, use device= in its place"
            )
            self._chain = []

    def _release_if_idle(self) -> None:
        """Stops watching until the next read, unless a wrapper has something left to hand on."""
        is_ending = self._has_ended and any(not each.is_running for each in self._chain)
        if not (is_ending or any(each.may_have_more for each in self._chain)):
            frame_events.release(self)


def uncountable(cause: str) -> RecoveryError:
    """Returns the error for a loader that cannot know which batches have been used."""
    return RecoveryError(
        f"ElasticLoader cannot tell which batches have been used, as {cause}; loop over the loader itself, "
        "and let it read ahead with device= and num_workers="
    )


def _wrappers_from(frame: FrameType | None) -> list[tuple[_Key, FrameType]]:
    """Returns the frames of wrappers, from one frame outward. The loader's own are none."""
    found = []
    while frame:
        if (key := _key_of(frame)) and frame.f_globals.get("__package__") != __package__:
            found.append((key, frame))
        frame = frame.f_back
    return found


def _key_of(frame: FrameType) -> _Key | None:
    """Returns what identifies the wrapper that runs in a frame, if one does."""
    code = frame.f_code
    if frame_events.is_generator(code):
        return id(frame), code
    if code.co_name in _METHODS and code.co_argcount:
        owner = frame.f_locals.get(code.co_varnames[0])
        if _next_methods(type(owner)):
            return id(owner), type(owner)
    return None


def _next_methods(kind: object) -> list[CodeType]:
    methods = (inspect.unwrap(method) for name in _NEXT if (method := getattr(kind, name, None)))
    return [method.__code__ for method in methods if inspect.isfunction(method)]


def _hands_on(code: CodeType) -> bool:
    return frame_events.is_generator(code) or code.co_name in _NEXT


def _name_of(frame: FrameType, key: _Key) -> str:
    return key[1].__name__ if isinstance(key[1], type) else f"{frame.f_code.co_qualname}()"
