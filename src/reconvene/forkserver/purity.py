"""Which statements cannot change what a later import sees: variables, sys.path, or anything else."""

import ast
from collections.abc import Collection

# Calls and decorators, by their last name, that only build a value.
_PURE = frozenset(
    """
    NamedTuple NewType ParamSpec Path TypeVar abspath abstractmethod basename cache cached_property
    classmethod contextmanager dataclass dict dirname field float frozenset getLogger get_logger
    inference_mode int join len list lru_cache namedtuple no_grad overload override property range record
    realpath resolve set setter staticmethod str tuple
    """.split()  # noqa: SIM905
)


def is_inert(statement: ast.stmt, users_names: Collection[str]) -> bool:
    """What the user has defined is not trusted, whatever its name."""

    def trusted(callee: ast.expr) -> bool:
        return last_name(callee) in _PURE and last_name(callee) not in users_names

    def pure(*nodes: ast.AST | None) -> bool:
        # Even a read of a variable counts, since a later import may set it.
        return all(
            trusted(part.func) if isinstance(part, ast.Call) else last_name(part) != "environ"
            for node in filter(None, nodes)
            for part in ast.walk(node)
        )

    def plainly_decorated(decorators: list[ast.expr]) -> bool:
        return all(pure(each) if isinstance(each, ast.Call) else trusted(each) for each in decorators)

    match statement:
        case ast.Pass():
            return True
        case ast.Expr(value):
            return pure(value)
        case ast.Assign(targets, value):
            return all(isinstance(target, ast.Name) for target in targets) and pure(value)
        case ast.AnnAssign(ast.Name(), annotation, value):
            return pure(annotation, value)
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            return plainly_decorated(statement.decorator_list) and pure(statement.args)
        case ast.ClassDef():
            return (
                plainly_decorated(statement.decorator_list)
                and pure(*statement.bases, *statement.keywords)
                and all(is_inert(member, users_names) for member in statement.body)
            )
    return False


def last_name(node: ast.AST) -> str:
    """`c` of `a.b.c`."""
    return getattr(node, "attr", None) or getattr(node, "id", "")
