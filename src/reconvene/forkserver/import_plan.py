"""Finds what the script would import first anyway: the libraries in its leading import statements.

The walk follows Python's own order. It looks through the user's modules without running them, and
ends at the first statement that could do more than import or define something.
"""

import ast
import builtins
import importlib.util
import os
from collections.abc import Iterator
from typing import NamedTuple

from reconvene import log
from reconvene.forkserver import modules
from reconvene.forkserver.purity import OWN, UNKNOWN, Namespace

_CATCHES_IMPORT_ERROR = ("ImportError", "ModuleNotFoundError", "Exception")
_TYPE_CHECKING = ("typing.TYPE_CHECKING", "typing_extensions.TYPE_CHECKING")


class ParsedModule(NamedTuple):
    """One of the user's modules, parsed."""

    path: str
    package: str
    tree: ast.Module


class _EndOfImports(Exception):
    """Ends the walk. Its text says where."""


class ImportPlan:
    """The import statements to preload for a script's path or a module's name, and where they end."""

    def __init__(self, *, script: str | None = None, module: str | None = None) -> None:
        self.statements: dict[str, tuple[str, int]] = {}
        """The file and line of each statement, by its text."""
        self._namespaces: dict[str, Namespace] = {}  # By the module's file.
        self.stopped_at = ""
        self.main: ParsedModule | None = None
        self._own_package = module.partition(".")[0] if module else None
        self._entered: set[str] = set()
        try:
            if module:
                self._walk_main_module(module)
            elif script:
                self._walk_main(os.path.join(script, "__main__.py") if os.path.isdir(script) else script, "")
        except _EndOfImports as stop:
            self.stopped_at = str(stop)

    def is_users(self, name: str) -> bool:
        """Tells whether a module is the user's own, and so is read but never preloaded."""
        top = name.partition(".")[0]
        spec = modules.locate(top)
        return top == self._own_package or (spec is not None and not modules.is_library(spec))

    def source_of(self, name: str) -> ParsedModule | None:
        """Returns a module parsed, or None if it has no valid source."""
        spec = modules.locate(name)
        if spec and spec.origin and (tree := modules.parse(spec.origin)):
            is_package = spec.submodule_search_locations is not None
            return ParsedModule(spec.origin, name if is_package else name.rpartition(".")[0], tree)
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
            self.main = ParsedModule(path, package, tree)
            for parent in lineage(package):
                self._enter(parent)
            self._walk(tree.body, self.main)

    def _enter(self, name: str) -> None:
        spec = modules.locate(name)
        if name in self._entered or spec is None or spec.origin is None:
            return
        self._entered.add(name)
        if (source := self.source_of(name)) is None:
            raise _EndOfImports(f"`import {name}`, which has no source to read")
        self._walk(source.tree.body, source)

    def _walk(self, body: list[ast.stmt], source: ParsedModule) -> None:
        namespace = self._namespaces.setdefault(source.path, Namespace(self._in_own_module))
        for statement in body:
            match statement:
                case ast.Import() | ast.ImportFrom():
                    self._import(statement, source)
                    self._bind(statement, source, namespace)
                case ast.If(test) if namespace.resolve(test) in _TYPE_CHECKING:
                    self._walk(statement.orelse, source)
                case ast.If(test) if ast.unparse(test) == "__name__ == '__main__'":
                    self._walk(statement.body if source is self.main else statement.orelse, source)
                case ast.Try(handlers=[handler], finalbody=[]) if _catches_import_error(handler):
                    self._walk_optional(statement, handler, source)
                case _ if not namespace.run(statement):
                    raise _EndOfImports(f"{os.path.basename(source.path)} line {statement.lineno}")

    def _walk_optional(self, attempt: ast.Try, handler: ast.ExceptHandler, source: ParsedModule) -> None:
        for statement in attempt.body:
            if not all(modules.locate(name.partition(".")[0]) for name in imported_names(statement, source)):
                self._walk(handler.body, source)
                return
            self._walk([statement], source)
        self._walk(attempt.orelse, source)

    def _import(self, statement: ast.Import | ast.ImportFrom, source: ParsedModule) -> None:
        for name in imported_names(statement, source):
            if not modules.locate(name.partition(".")[0]):
                raise _EndOfImports  # The workers will fail here, in Python's words.
            if self.is_users(name):
                for module in lineage(name):
                    self._enter(module)
            elif isinstance(statement, ast.Import):
                self._add(f"import {name}", source, statement)
            else:
                # As written, since libraries such as transformers load a name when it is asked for.
                self._add(ast.unparse(statement), source, statement)

    def _bind(self, statement: ast.Import | ast.ImportFrom, source: ParsedModule, names: Namespace) -> None:
        """Notes what the names that an import statement binds stand for."""
        for alias, imported in zip(statement.names, imported_names(statement, source), strict=False):
            module = imported.rpartition(".")[0]
            if isinstance(statement, ast.Import):
                module = imported if alias.asname else imported.partition(".")[0]
                names.names[alias.asname or module] = self._meaning_of(module)
            elif alias.name != "*":
                meaning = names.attribute(self._meaning_of(module), alias.name)
                names.names[alias.asname or alias.name] = meaning
            else:
                self._bind_all(module, names)

    def _bind_all(self, module: str, names: Namespace) -> None:
        """Notes a `*` import. `__all__` may leave any name out, so only what both agree on is known."""
        theirs = self._namespace_of(module) if self.is_users(module) else None
        if theirs is None or theirs.has_unknown_names:
            names.names, names.has_unknown_names = dict.fromkeys(names.names, UNKNOWN), True
        for name, meaning in theirs.names.items() if theirs else ():
            is_new = name not in names.names and not hasattr(builtins, name)
            names.names[name] = meaning if is_new or names.names.get(name) == meaning else UNKNOWN

    def _meaning_of(self, module: str) -> str:
        return OWN + module if self.is_users(module) else module

    def _namespace_of(self, module: str) -> Namespace | None:
        spec = modules.locate(module)
        return self._namespaces.get(spec.origin or "") if spec else None

    def _in_own_module(self, module: str, name: str) -> str:
        """Returns what a name in one of the user's modules stands for, which may be a submodule."""
        if (namespace := self._namespace_of(module)) and name in namespace.names:
            return namespace.names[name]
        return f"{OWN}{module}.{name}" if modules.locate(f"{module}.{name}") else UNKNOWN

    def _add(self, text: str, source: ParsedModule, statement: ast.stmt) -> None:
        if not text.startswith("from __future__ "):
            self.statements.setdefault(text, (os.path.abspath(source.path), statement.lineno))


def lineage(name: str) -> Iterator[str]:
    """Yields a module's packages and then the module: `a`, `a.b`, `a.b.c`."""
    parts = name.split(".") if name else []
    return (".".join(parts[: index + 1]) for index in range(len(parts)))


def imported_names(statement: ast.AST, source: ParsedModule) -> list[str]:
    """Returns every module that this statement may import."""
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


def last_name(node: ast.AST) -> str:
    """Returns the `c` of `a.b.c`, or "" for what is no name."""
    return getattr(node, "attr", None) or getattr(node, "id", "")
