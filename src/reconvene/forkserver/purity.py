"""Tells whether a statement of the user's could change what a later import sees, such as a variable.

Each name is followed to what it stands for, through imports, aliases and assignments. A call is trusted only
if that leads to one of a few functions that are known to do nothing but build a value.
"""

import ast
import builtins
from collections.abc import Callable

# What a name stands for, as a dotted path in which `()` is a call's result: `pathlib.Path().parent`.
# A module of the user's own is `OWN` and its name. Anything else that the user has made is `UNKNOWN`.
UNKNOWN, OWN = "?", "own:"
_PLAIN_CLASS = "?class"  # Of the user's, and subclassing it runs none of their code.
_PATH = "pathlib.Path()"
_TEXT = "builtins.str()"
_PURE_IN = {
    "abc": "abstractmethod",
    "accelerate.logging": "get_logger",
    "builtins": "bool classmethod dict float frozenset int len list object property range set "
    "staticmethod str tuple",
    "builtins.property()": "deleter setter",
    "collections": "OrderedDict defaultdict namedtuple",
    "contextlib": "contextmanager",
    "dataclasses": "dataclass field",
    "datasets.logging": "get_logger",
    "datasets.utils.logging": "get_logger",
    "enum": "auto unique",
    "functools": "cache cached_property lru_cache partial total_ordering",
    "logging": "getLogger",
    "os.path": "abspath basename dirname join normpath realpath",
    "pathlib": "Path",
    "re": "compile",
    "torch": "inference_mode no_grad",
    "torch.distributed.elastic.multiprocessing.errors": "record",
    "transformers.logging": "get_logger",
    "transformers.utils.logging": "get_logger",
    "typing": "NamedTuple NewType ParamSpec TypeVar TypedDict final overload override runtime_checkable",
    "typing_extensions": "NamedTuple NewType ParamSpec TypeVar TypedDict final overload override",
    _PATH: "absolute joinpath resolve",
    _TEXT: "format join split strip",
}
_PURE = frozenset(f"{owner}.{name}" for owner, names in _PURE_IN.items() for name in names.split())
# Results that are again what they were made from.
_SAME = {
    **{f"{_PATH}.{each}": _PATH for each in ("absolute()", "joinpath()", "resolve()", "parent", "parents")},
    "builtins.property().setter()": "builtins.property()",
    "builtins.property().deleter()": "builtins.property()",
}
_METACLASSES = ("abc.ABCMeta", "builtins.type")
_VARIABLES = ("os.environ", "os.environb", "posix.environ")


class Namespace:
    """The names that a module or class of the user's has bound so far, with what each stands for."""

    def __init__(self, in_own_module: Callable[[str, str], str], outer: "Namespace | None" = None) -> None:
        self.names: dict[str, str] = {}
        self.has_unknown_names = False
        """Whether a `*` import may have bound any name that is not in `names`, a builtin's too."""
        self._in_own_module = in_own_module
        self._outer = outer

    def attribute(self, owner: str, name: str) -> str:
        """Returns what an attribute of something stands for."""
        if owner.startswith(OWN):
            return self._in_own_module(owner.removeprefix(OWN), name)
        return UNKNOWN if owner.startswith(UNKNOWN) else _SAME.get(f"{owner}.{name}", f"{owner}.{name}")

    def resolve(self, node: ast.expr) -> str:
        """Returns what an expression stands for."""
        match node:
            case ast.Name(name) if name in self.names:
                return self.names[name]
            case ast.Name() if self._outer:
                return self._outer.resolve(node)
            case ast.Name(name) if hasattr(builtins, name) and not self.has_unknown_names:
                return f"builtins.{name}"
            case ast.Attribute(value, name):
                return self.attribute(self.resolve(value), name)
            case ast.Call(callee):
                return _result_of(self.resolve(callee))
            case ast.Constant(str()) | ast.JoinedStr():
                return _TEXT
            case ast.BinOp(value, ast.Div()) | ast.Subscript(value) if self.resolve(value) == _PATH:
                return _PATH
        return UNKNOWN

    def run(self, statement: ast.stmt) -> bool:
        """Notes what a statement binds, and tells whether it does no more than that. It is no import."""
        match statement:
            case ast.Pass():
                return True
            case ast.Expr(value):
                return self._are_pure(value)
            case ast.Assign(targets, value) if self._are_pure(value):
                meaning = self.resolve(value)
                return all(self._bind(target, meaning) for target in targets)
            case ast.AnnAssign(ast.Name() as target, annotation, value) if self._are_pure(annotation, value):
                return value is None or self._bind(target, self.resolve(value))
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                is_pure = self._are_pure(statement.args, statement.returns)
                return is_pure and self._define(statement.name, statement.decorator_list, UNKNOWN)
            case ast.ClassDef():
                return self._run_class(statement)
        return False

    def _bind(self, target: ast.expr, meaning: str) -> bool:
        if isinstance(target, ast.Name):
            self.names[target.id] = meaning
        return isinstance(target, ast.Name)

    def _define(self, name: str, decorators: list[ast.expr], meaning: str) -> bool:
        for decorator in reversed(decorators):
            is_called = isinstance(decorator, ast.Call)
            if not (self._are_pure(decorator) if is_called else self.resolve(decorator) in _PURE):
                return False
            if meaning != _PLAIN_CLASS and not is_called:
                meaning = _result_of(self.resolve(decorator))
        self.names[name] = meaning
        return True

    def _run_class(self, statement: ast.ClassDef) -> bool:
        """Runs a class statement, which calls its metaclass and its bases' `__init_subclass__`."""
        for base in statement.bases:
            if self.resolve(base.value if isinstance(base, ast.Subscript) else base) == UNKNOWN:
                return False
        for keyword in statement.keywords:
            if keyword.arg in ("metaclass", None) and self.resolve(keyword.value) not in _METACLASSES:
                return False
        body = Namespace(self._in_own_module, self._outer or self)
        if not self._are_pure(*statement.bases, *statement.keywords) or not all(
            map(body.run, statement.body)
        ):
            return False
        meaning = UNKNOWN if "__init_subclass__" in body.names else _PLAIN_CLASS
        return self._define(statement.name, statement.decorator_list, meaning)

    def _are_pure(self, *nodes: ast.AST | None) -> bool:
        parts = [part for node in filter(None, nodes) for part in ast.walk(node)]
        # A comprehension's own names hide ours.
        local = {part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)}
        inner = Namespace(self._in_own_module, self)
        inner.names = dict.fromkeys(local, UNKNOWN)
        return all(_is_pure(part, inner) for part in parts)


def _is_pure(part: ast.AST, namespace: Namespace) -> bool:
    match part:
        case ast.Call(callee):
            return namespace.resolve(callee) in _PURE
        case ast.Name() | ast.Attribute():
            return namespace.resolve(part) not in _VARIABLES  # Even a read, since a later import may set it.
    return not isinstance(part, ast.NamedExpr)


def _result_of(callee: str) -> str:
    return _SAME.get(f"{callee}()", f"{callee}()") if callee in _PURE else UNKNOWN
