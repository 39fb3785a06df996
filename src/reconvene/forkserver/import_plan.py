"""What the script would import first anyway: the libraries in its leading import statements.

The walk follows Python's own order. It looks through the user's modules without running them, and
ends at the first statement that could do more than import or define something.
"""

import ast
import importlib.util
import os
from collections.abc import Iterator
from typing import NamedTuple

from reconvene import log
from reconvene.forkserver import modules
from reconvene.forkserver.purity import is_inert, last_name

_CATCHES_IMPORT_ERROR = ("ImportError", "ModuleNotFoundError", "Exception")


class Source(NamedTuple):
    path: str
    package: str
    tree: ast.Module


class Stop(Exception):
    """The text says where the walk ended."""


class ImportPlan:
    """Give it a script's path or a module's name."""

    def __init__(self, *, script: str | None = None, module: str | None = None) -> None:
        self.statements: dict[str, tuple[str, int]] = {}
        """Each with its file and line."""
        self._users_names: set[str] = set()
        self.stopped_at = ""
        self.main: Source | None = None
        self._own_package = module.partition(".")[0] if module else None
        self._entered: set[str] = set()
        try:
            if module:
                self._walk_main_module(module)
            elif script:
                self._walk_main(os.path.join(script, "__main__.py") if os.path.isdir(script) else script, "")
        except Stop as stop:
            self.stopped_at = str(stop)

    def is_users(self, name: str) -> bool:
        top = name.partition(".")[0]
        spec = modules.locate(top)
        return top == self._own_package or (spec is not None and not modules.is_library(spec))

    def source_of(self, name: str) -> Source | None:
        spec = modules.locate(name)
        if spec and spec.origin and (tree := modules.parse(spec.origin)):
            is_package = spec.submodule_search_locations is not None
            return Source(spec.origin, name if is_package else name.rpartition(".")[0], tree)
        return None

    def _walk_main_module(self, name: str) -> None:
        spec = modules.locate(name)
        if spec and spec.submodule_search_locations is not None:
            name += ".__main__"
            spec = modules.locate(name)
        if spec and spec.origin:
            self._walk_main(spec.origin, name.rpartition(".")[0])

    def _walk_main(self, path: str, package: str) -> None:
        if tree := modules.parse(path):
            self.main = Source(path, package, tree)
            for parent in lineage(package):
                self._enter(parent)
            self._walk(tree.body, self.main)

    def _enter(self, name: str) -> None:
        spec = modules.locate(name)
        if name in self._entered or spec is None or spec.origin is None:
            return
        self._entered.add(name)
        if (source := self.source_of(name)) is None:
            raise Stop(f"`import {name}`, which has no source to read")
        self._walk(source.tree.body, source)

    def _walk(self, body: list[ast.stmt], source: Source) -> None:
        for statement in body:
            match statement:
                case ast.Import() | ast.ImportFrom():
                    self._import(statement, source)
                case ast.If(test) if last_name(test) == "TYPE_CHECKING":
                    self._walk(statement.orelse, source)
                case ast.If(test) if ast.unparse(test) == "__name__ == '__main__'":
                    self._walk(statement.body if source is self.main else statement.orelse, source)
                case ast.Try(handlers=[handler], finalbody=[]) if _catches_import_error(handler):
                    self._walk_optional(statement, handler, source)
                case _ if not is_inert(statement, self._users_names):
                    raise _stop(statement, source)
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                    self._users_names.add(name)

    def _walk_optional(self, attempt: ast.Try, handler: ast.ExceptHandler, source: Source) -> None:
        for statement in attempt.body:
            if not all(modules.locate(name.partition(".")[0]) for name in imported_names(statement, source)):
                self._walk(handler.body, source)
                return
            self._walk([statement], source)
        self._walk(attempt.orelse, source)

    def _import(self, statement: ast.Import | ast.ImportFrom, source: Source) -> None:
        for name in imported_names(statement, source):
            if not modules.locate(name.partition(".")[0]):
                raise Stop  # The workers will fail here, in Python's words.
            if self.is_users(name):
                for module in lineage(name):
                    self._enter(module)
            elif isinstance(statement, ast.Import):
                self._add(f"import {name}", source, statement)
            else:
                # As written, since libraries such as transformers load a name when it is asked for.
                self._add(ast.unparse(statement), source, statement)

    def _add(self, text: str, source: Source, statement: ast.stmt) -> None:
        if not text.startswith("from __future__ "):
            self.statements.setdefault(text, (os.path.abspath(source.path), statement.lineno))


def lineage(name: str) -> Iterator[str]:
    """`a`, `a.b`, `a.b.c`."""
    parts = name.split(".") if name else []
    return (".".join(parts[: index + 1]) for index in range(len(parts)))


def imported_names(statement: ast.AST, source: Source) -> list[str]:
    """Every module that this statement may import."""
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    if not isinstance(statement, ast.ImportFrom):
        return []
    try:
        base = importlib.util.resolve_name("." * statement.level + (statement.module or ""), source.package)
    except ImportError as error:
        log.swallowed(error)
        return []
    return [f"{base}.{alias.name}" for alias in statement.names]


def _catches_import_error(handler: ast.ExceptHandler) -> bool:
    caught = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    return any(kind is None or last_name(kind) in _CATCHES_IMPORT_ERROR for kind in caught)


def _stop(statement: ast.stmt, source: Source) -> Stop:
    return Stop(f"{os.path.basename(source.path)} line {statement.lineno}")
