"""Which statements cannot change what a later import sees: variables, sys.path, or anything else."""

import ast

# Calls and decorators, by their last name, that only build a value.
_PURE = frozenset(
    """
    NamedTuple NewType ParamSpec Path TypeVar abspath abstractmethod basename cache cached_property
    classmethod contextmanager dataclass dict dirname field float frozenset getLogger get_logger
    inference_mode int join len list lru_cache namedtuple no_grad overload override property range record
    realpath resolve set setter staticmethod str tuple
    """.split()  # noqa: SIM905
)


def is_inert(statement: ast.stmt) -> bool:
    match statement:
        case ast.Pass():
            return True
        case ast.Expr(value):
            return _is_pure(value)
        case ast.Assign(targets, value):
            return all(isinstance(target, ast.Name) for target in targets) and _is_pure(value)
        case ast.AnnAssign(ast.Name(), annotation, value):
            return _is_pure(annotation) and (value is None or _is_pure(value))
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            return all(map(_is_pure_callable, statement.decorator_list)) and _is_pure(statement.args)
        case ast.ClassDef():
            return (
                all(map(_is_pure_callable, statement.decorator_list))
                and all(map(_is_pure, [*statement.bases, *statement.keywords]))
                and all(map(is_inert, statement.body))
            )
    return False


def last_name(expression: ast.expr) -> str:
    """`c` of `a.b.c`."""
    return getattr(expression, "attr", None) or getattr(expression, "id", "")


def _is_pure(node: ast.AST) -> bool:
    return all(last_name(call.func) in _PURE for call in ast.walk(node) if isinstance(call, ast.Call))


def _is_pure_callable(decorator: ast.expr) -> bool:
    return _is_pure(decorator) if isinstance(decorator, ast.Call) else last_name(decorator) in _PURE
