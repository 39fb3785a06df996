"""Finds out what a pickle would do, without doing any of it.

It steps through the opcodes with descriptions on the stack, where the unpickler would have objects. An
unpickler's `find_class` could not do this job, as it does not learn whether a global is called, changed, or
only referred to. And as nothing is built, a commit can run the very check that a resume runs.
"""

import enum
import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic

from reconvene._compat import pickled_names as names
from reconvene._compat.pickled_names import Use
from reconvene.recovery.pickles import arrays, opcodes
from reconvene.recovery.pickles.allowlist import Allowlist, Global
from reconvene.recovery.pickles.call_guard import CallGuard
from reconvene.recovery.pickles.opcodes import MalformedPickle
from reconvene.text import short_list

_LITERALS = frozenset(
    ["BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT", "BYTEARRAY8", "NONE"]
    + [each for kind in ("BINUNICODE", "BINBYTES") for each in (kind, f"SHORT_{kind}", f"{kind}8")]
)
_CONSTANTS = {"NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_CONTAINERS = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}
_FILLED = {"APPEND": list, "APPENDS": list, "SETITEM": dict, "SETITEMS": dict, "ADDITEMS": set}
_COUNTS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}  # Others take all up to a mark.
_ANNOTATIONS = ("operator.getitem", "functools.reduce", "builtins.type", "types.GenericAlias")
# The persistent ids of `flat_values`, other than its tensors' numbers.
_OURS = dict.fromkeys(["ProcessSet", "Member", "Blocks"], Use.VALUE | Use.NEW | Use.FILL)
_OURS |= {"same host": Use.VALUE, "tensor": Use.CALL}


class UnsafePickle(Exception):
    """A pickle uses these globals in a way that is not allowed."""

    def __init__(self, refused: Sequence[Global]) -> None:
        super().__init__(short_list(refused))
        self.refused = refused

    @property
    def advice(self) -> str:
        """Returns words that end with the line that allows them."""
        entries = []
        for each in self.refused:
            # An import would make its name local in a function, and a package may hide one of its modules.
            entry = each.name if each.module == "__main__" else f'resolve_name("{each.module}:{each.name}")'
            has_name = each.found is None or hasattr(each.found, "__qualname__")
            entries.append(entry if has_name else f'({entry}, "{each}")')
        is_imported = any(each.module != "__main__" for each in self.refused)
        imports = "from pkgutil import resolve_name; " if is_imported else ""
        line = f"{imports}torch.serialization.add_safe_globals([{', '.join(entries)}])"
        return f"put this before the first elastic function: {line}"


@dataclass(eq=False)
class _Object:
    """Describes an object that the unpickler would make. Literals and tuples stand for themselves."""

    maker: Global | type | None = None  # A type means a plain container.
    arguments: tuple[Any, ...] = ()
    is_open: bool = False  # Whether it may still be given items and a state.
    items: list[Any] | None = None
    dtype: Any = None  # A NumPy dtype, once its state has been checked.


def verify(pickled: bytes, allowlist: Allowlist) -> CallGuard:
    """Returns the block in which loading the pickle calls nothing but what the allowlist permits.

    Raises:
        UnsafePickle: It names what the script would have to allow.
        MalformedPickle: No pickler has written it.
    """
    verifier = _Verifier(allowlist)
    try:
        verifier.run(pickled)
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise MalformedPickle(f"its pickle makes no sense ({type(error).__name__})") from None
    except MalformedPickle:
        if not verifier.refused:
            raise
    if verifier.refused:
        raise UnsafePickle(list(verifier.refused.values()))
    return verifier.guard


class _Verifier:
    """The unpickler's stack machine, for one pickle."""

    def __init__(self, allowlist: Allowlist) -> None:
        self.refused: dict[str, Global] = {}
        self.guard = CallGuard(allowlist)
        self._allowlist = allowlist
        self._values: set[Global] = set()
        self._makers: set[Global] = set()
        self._stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._names_setstate = False

    def run(self, pickled: bytes) -> None:
        for opcode, argument in opcodes.read(io.BytesIO(pickled)):
            if opcode in _LITERALS:
                self._names_setstate |= type(argument) is str and argument == "__setstate__"
                self._stack.append(argument)
            else:
                self._step(opcode, argument)
        for each in self._values:
            self.guard.bar(each.run_by_a_call())
        for each in self._makers:
            self.guard.bar(each.run_by_a_call_of_its_object())

    def _step(self, opcode: str, argument: Any) -> None:
        stack = self._stack
        match opcode:
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "MARK":
                self._below_marks.append(stack)
                self._stack = []
            case "POP":
                stack.pop()
            case "POP_MARK":
                self._stack = self._below_marks.pop()
            case "STOP":
                self._take(1)
            case _ if opcode in _FILLED:
                items = self._take(_COUNTS.get(opcode))
                self._fill(self._stack[-1], _FILLED[opcode], items)
            case "BUILD":
                (state,) = self._take(1)
                self._build(stack[-1], state)
            case _:
                made = self._make(opcode, argument)
                if type(made) is _Object and isinstance(made.maker, Global):
                    self._makers.add(made.maker)
                self._stack.append(made)

    def _make(self, opcode: str, argument: Any) -> Any:
        """Returns what an opcode pushes."""
        stack = self._stack
        match opcode:
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._take(_COUNTS.get(opcode)))
            case _ if opcode in _CONSTANTS:
                return _CONSTANTS[opcode]
            case _ if opcode in _CONTAINERS:
                return _Object(_CONTAINERS[opcode], is_open=True, items=[])
            case "FROZENSET":
                return _Object(frozenset, items=self._take(None))
            case "GLOBAL" | "STACK_GLOBAL":
                return self._global(*(argument or self._take(2)))
            case "PERSID" | "BINPERSID":
                (name,) = argument or self._take(1)
                return _Object() if type(name) is int else Global("reconvene", name, _OURS[name])
            case "REDUCE":
                arguments = stack.pop()
                return self._call(stack.pop(), arguments)
            case "NEWOBJ" | "NEWOBJ_EX":
                keywords = stack.pop().items if opcode == "NEWOBJ_EX" and _is(stack[-1], dict) else ()
                if opcode == "NEWOBJ_EX" and keywords == ():
                    raise MalformedPickle("its pickle has keywords that are no dict")
                arguments = stack.pop()
                return self._new(stack.pop(), arguments, keywords)
        raise MalformedPickle(f"its pickle has the outdated opcode {opcode}")

    def _take(self, count: int | None) -> list[Any]:
        """Pops so many items, or all up to the mark. They become values, which others could call."""
        if count is None:
            items, self._stack = self._stack, self._below_marks.pop()
        else:
            items = [self._stack.pop() for _ in range(count)][::-1]
        for item in items:
            if type(item) is Global:
                self._require(item, Use.VALUE in item.use)
                self._values.add(item)
            elif type(item) is _Object and item.is_open and _is(item, names.DTYPE):
                self._require(item.maker, False)  # Its state could change under an array that has it.
        return items

    def _require(self, named: Any, is_allowed: object) -> None:
        if is_allowed:
            return
        if not isinstance(named, Global) or named.module == "reconvene":
            raise MalformedPickle("its pickle calls or changes an object that it has not made")
        if not named.is_registered:
            self.refused[str(named)] = named

    def _global(self, module: Any, name: Any) -> Global:
        if not (
            type(module) is type(name) is str and all(map(str.isidentifier, f"{module}.{name}".split(".")))
        ):
            raise MalformedPickle("its pickle has a global that is no name")
        named = self._allowlist.look_up(module, name)
        self._require(named, named.use)
        return named

    def _fill(self, target: Any, kind: type, items: list[Any]) -> None:
        self._require(getattr(target, "maker", None), type(target) is _Object and target.is_open)
        if not isinstance(maker := target.maker, Global):
            self._require(None, maker is kind)
            target.items += items
        elif isinstance(maker.found, type) and Use.CALL not in maker.use:
            self._require(maker, issubclass(maker.found, kind))

    def _new(self, kind: Any, arguments: Any, keywords: Any) -> _Object:
        self._require(kind, type(kind) is Global and type(arguments) is tuple and Use.NEW in kind.use)
        if isinstance(kind.found, type) and (arguments or keywords):
            self._require(kind, any(hasattr(kind.found, f"__getnewargs{end}__") for end in ("", "_ex")))
        return _Object(kind, arguments, is_open=True)

    def _call(self, function: Any, arguments: Any) -> Any:
        if type(function) is _Object and isinstance(function.maker, Global):  # A method, or a `partial`.
            self._require(function.maker, False)
            return _Object(function.maker, is_open=True)
        self._require(
            function, type(function) is Global and type(arguments) is tuple and Use.CALL in function.use
        )
        made = _Object(function, arguments, is_open=Use.FILL in function.use)
        if function.is_registered or Use.CALL not in function.use:
            made.is_open = True
            return made
        match function.canonical, arguments:
            case names.GETATTR, (Global() as owner, str(name)):
                return self._global(owner.module, f"{owner.name}.{name}")
            case names.GETATTR, (_Object(maker=Global(found=type() as kind) as maker), str(name)):
                method = self._allowlist.look_up(maker.module, f"{maker.name}.{name}")
                self._require(method, self._allowlist.is_own_method(kind, name))
                self._values.add(method)
                return _Object(method)
            case names.TENSOR_SUBCLASS, (Global() as inner, _, tuple(inner_arguments), _):
                self._require(function, inner.module == "torch._utils")
                self._call(inner, inner_arguments)
                made.is_open = False
            case names.PARTIAL, _:
                self._bind(arguments)
            case name, _ if check := _CHECKS.get(name):
                self._require(function, check(*arguments))
                made.is_open = name in (names.DTYPE, "builtins.iter", *names.GENERATORS)
            case name, _ if name in names.CHECKED:
                self._require(function, False)
            case _ if isinstance(function.found, type) and Use.FILL not in function.use:  # An enum.
                self._require(function, len(arguments) == 1)
        return made

    def _bind(self, bound: Iterable[Any]) -> None:
        """Checks a `partial`, which is a call that the pickle has chosen, and that the script will make."""
        function, *arguments = bound
        self._require(
            getattr(function, "maker", function), type(function) is Global and Use.BIND in function.use
        )
        for each in arguments:  # A harmless function may call its arguments, as `max` does its key.
            if type(each) is Global:
                self._require(each, Use.BIND in each.use or isinstance(each.found, enum.Enum))
            elif type(each) is _Object and isinstance(maker := each.maker, Global):
                is_alias = maker.canonical in _ANNOTATIONS  # It passes a call on to its origin.
                self._require(maker, not (is_alias or maker.makes_callables))

    def _build(self, target: Any, state: Any) -> None:
        maker = getattr(target, "maker", None)
        self._require(maker, type(target) is _Object and target.is_open and isinstance(maker, Global))
        # The unpickler looks `__setstate__` and `extend` up in the object, where a state could put others.
        target.is_open = False
        assert isinstance(maker, Global)
        if self._names_setstate and isinstance(kind := maker.found, type):
            self._require(maker, not (hasattr(kind, "__getattr__") or issubclass(kind, dict)))
        if maker.is_registered:
            return
        match maker.canonical, state:
            case names.PARTIAL, (function, tuple(arguments), keywords, _):
                self._bind([function, *arguments, *_closed(keywords).values()])
            case names.DTYPE, _ if getattr(target.arguments[0], "is_registered", False):
                pass  # Another library's scalar type describes itself.
            case names.DTYPE, (_, _, subarray, _, fields, *_):
                code = "V" if _has_name(target.arguments[0], names.RECORD) else target.arguments[0]
                plain = (*state[:2], _with_dtypes(subarray), state[3], _with_dtypes(fields), *state[5:])
                target.dtype = arrays.checked_dtype(code, plain) if type(code) is str else None
                self._require(maker, target.dtype is not None)
            case names.ARRAY | names.MASKED_ARRAY, (1, tuple(shape), _, _, data, *_):
                if type(data) is _Object:
                    data.is_open = False
                    self._require(maker, _is(data, list) and arrays.fills(shape, len(data.items or ())))
            case names.PARTIAL | names.DTYPE | names.ARRAY | names.MASKED_ARRAY, _:
                self._require(maker, False)


def _is(item: Any, maker: str | type) -> bool:
    """Tells whether an item is a plain container of this type, or was made by the global of this name."""
    found = getattr(item, "maker", None)
    return found.canonical == maker if isinstance(found, Global) else found is maker


def _closed(mapping: Any) -> dict[Any, Any]:
    """Returns the items of a dict or of None, which the pickle then may not add to."""
    if mapping is None:
        return {}
    if not _is(mapping, dict):
        raise MalformedPickle("its pickle has another object where a dict belongs")
    mapping.is_open = False
    return dict(zip(mapping.items[::2], mapping.items[1::2], strict=True))


def _with_dtypes(item: Any) -> Any:
    """Returns a part of a dtype's state, with the real dtypes in it."""
    if type(item) is tuple:
        return tuple(map(_with_dtypes, item))
    if _is(item, dict):
        return {key: _with_dtypes(each) for key, each in _closed(item).items()}
    return item.dtype if type(item) is _Object else item


def _is_annotation(item: Any) -> bool:
    """Tells whether an item is made of types. A string in it would be code."""
    if type(item) is tuple:
        return all(map(_is_annotation, item))
    if _is(item, list):
        item.is_open = False
        return all(map(_is_annotation, item.items))
    return type(item) is Global or any(_is(item, maker) for maker in _ANNOTATIONS)


def _is_subscript(generic: Any = None, *arguments: Any) -> bool:
    if type(generic) is not Global:
        return False
    if generic.module == "typing":
        return generic.name == "Literal" or _is_annotation(arguments)
    kind = generic.found
    return isinstance(kind, type) and Generic in kind.__mro__ and _is_annotation(arguments)


def _is_of_numpy_random(item: Any) -> bool:
    named = getattr(item, "maker", item)
    return type(item) is str or (type(named) is Global and named.module.startswith("numpy.random."))


def _has_name(item: Any, *expected: str) -> bool:
    return type(item) is Global and item.canonical in expected


# Each takes a call's arguments, and tells whether it is of the kind that a pickler writes.
_CHECKS: dict[str, Callable[..., object]] = {
    "builtins.type": lambda value, *rest: (
        not rest and (value is None or _has_name(value, "builtins.Ellipsis", "builtins.NotImplemented"))
    ),
    "builtins.iter": lambda *arguments: len(arguments) == 1,  # With two, it calls the first.
    "functools.reduce": lambda function, *types: (
        _has_name(function, "operator.or_") and _is_annotation(types)
    ),
    "operator.getitem": _is_subscript,
    "operator.attrgetter": lambda *fields: all(
        type(each) is str and each.isidentifier() and not each.startswith("_") for each in fields
    ),
    # Without `copy`, the state would go into the dtype that all arrays share.
    names.DTYPE: lambda code, *flags: type(code) in (str, Global) and flags == (False, True),
    # A view of an array would outlive the memory that the array's state replaces.
    names.ARRAY_ON_BYTES: lambda data, *_: type(data) in (bytes, bytearray),
    "torch.from_numpy": lambda array: type(array) is _Object and not array.is_open,
    names.STORAGE: arrays.is_plain_storage,
    **dict.fromkeys(names.GENERATORS, lambda *arguments: all(map(_is_of_numpy_random, arguments))),
}
