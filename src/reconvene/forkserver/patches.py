"""Watches the calls of functions by replacing them for a while."""

import contextlib
import functools
import gc
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from reconvene import log
from reconvene._compat import cpython


@contextlib.contextmanager
def observe(
    owner: object,
    name: str,
    *,
    before: Callable[..., object] | None = None,
    after: Callable[..., object] | None = None,
) -> Iterator[None]:
    """Shows each call's arguments to `before`, and its result and arguments to `after`, for the block."""
    original = getattr(owner, name)
    watching = True

    @functools.wraps(original)
    def observed(*args: Any, **kwargs: Any) -> Any:
        if watching and before:
            before(*args, **kwargs)
        result = original(*args, **kwargs)
        if watching and after:
            after(result, *args, **kwargs)
        return result

    replacement = observed if inspect.isfunction(original) else _BuiltinStandIn(observed, original)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        watching = False  # A library may have kept a copy.
        if getattr(owner, name, None) is replacement:
            setattr(owner, name, original)


class Patches(contextlib.ExitStack):
    """Replacements that last until its block ends. Then the copies that modules have taken go too."""

    def __init__(self) -> None:
        super().__init__()
        self._pairs: list[tuple[Any, Any]] = []  # Each replacement with its original.
        self.callback(self._replace_copies)

    def observe(
        self,
        owner: object,
        name: str,
        *,
        before: Callable[..., object] | None = None,
        after: Callable[..., object] | None = None,
    ) -> None:
        """Observes the calls of a function, as `observe` does."""
        original = getattr(owner, name)
        self.enter_context(observe(owner, name, before=before, after=after))
        self._pairs.append((getattr(owner, name), original))

    def replace(self, owner: object, name: str, replacement: Callable[..., object]) -> None:
        """Puts a function in another's place. It must give the same results, as a library may wrap it."""
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(replacement))
        self._pairs.append((replacement, original))  # The owner holds a copy like any other.

    def observe_lookups(self, owner: type, name: str, on_lookup: Callable[[Any], object]) -> None:
        """Calls `on_lookup` with the instance or None whenever a method of a class in C is looked up."""
        original = vars(owner)[name]
        cpython.set_on_class(owner, name, _ObservedMethod(original, on_lookup))
        self.callback(cpython.set_on_class, owner, name, original)

    def _replace_copies(self) -> None:
        """Gives the original to whoever has run `from time import time`. Any other copy only passes on."""
        originals = {id(replacement): original for replacement, original in self._pairs}
        # Those with a holder besides their pair and this call.
        copied = [pair[0] for pair in self._pairs if sys.getrefcount(pair[0]) > 2]
        gc.unfreeze()
        ours = {id(copied), *map(id, self._pairs)}
        for holder in gc.get_referrers(*copied) if copied else ():
            if id(holder) not in ours:
                _replace_in(holder, originals)
        cpython.forget_class_attributes()


def _replace_in(holder: Any, originals: dict[int, Any]) -> None:
    if type(holder) in (dict, list):
        for key, value in list(holder.items() if type(holder) is dict else enumerate(holder)):
            if id(value) in originals:
                holder[key] = originals[id(value)]
    elif type(holder) is types.CellType:
        holder.cell_contents = originals[id(holder.cell_contents)]
    elif type(holder) is tuple:  # Such as a function's defaults.
        for index, value in enumerate(holder):
            if id(value) in originals:
                cpython.set_in_tuple(holder, index, originals[id(value)])
    else:
        with log.suppress(AttributeError):
            _replace_in(object.__getattribute__(holder, "__dict__"), originals)
        for slot in vars(type(holder)).values():
            with log.suppress(AttributeError):
                if type(slot) is types.MemberDescriptorType and id(slot.__get__(holder)) in originals:
                    slot.__set__(holder, originals[id(slot.__get__(holder))])


class _BuiltinStandIn:
    """Passes for a function in C, which unlike one in Python does not become a method in a class."""

    def __init__(self, call: Callable[..., Any], original: Callable[..., Any]) -> None:
        self._call = call
        self._original = original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        if name in ("_call", "_original", "__call__"):
            return object.__getattribute__(self, name)
        return getattr(self._original, name)

    def __eq__(self, other: object) -> bool:
        return other is self or self._original == other

    def __hash__(self) -> int:
        return hash(self._original)

    def __repr__(self) -> str:
        return repr(self._original)


class _ObservedMethod:
    """A descriptor that reports each lookup, and then gives the real method, so that no copy of it stays."""

    def __init__(self, original: Any, on_lookup: Callable[[Any], object]) -> None:
        self._original = original
        self._on_lookup = on_lookup

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        self._on_lookup(instance)
        return self._original.__get__(instance, owner)
