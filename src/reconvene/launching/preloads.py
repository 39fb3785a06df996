"""Chooses what the fork server imports: the libraries that the function or the user's modules refer to.

`forkserver.import_plan` finds the same for a script, by reading its source before it runs. A function has no
script to read: it may come from a notebook, and the ranks' script is ours. But the caller has imported all
that it needs, so this looks at the loaded objects. The result reaches the fork server as `--preload` does.
"""

import functools
import re
import sys
import threading
import types
from collections.abc import Iterable, Iterator

from reconvene import log
from reconvene._compat.torch.warm_start import COMPILER
from reconvene.forkserver.script_analysis import TRAINING_NAMES
from reconvene.launching import imports
from reconvene.launching.serialization import Contents

# By name, as the caller must not import these.
BASE = ("reconvene.launching.rank",)
GROUP = ("torch", "torch.distributed", "reconvene.recovery.api")
_TRAINS = re.compile(rf"\b({'|'.join(sorted(TRAINING_NAMES))})\b")

_lock = threading.Lock()
_chosen: dict[str, None] = dict.fromkeys(BASE)
_wanted: dict[str, None] = {}
_scanned: set[str] = set()


def want(modules: Iterable[str]) -> None:
    """Notes modules that later groups will need, so that one fork server serves them all."""
    with _lock:
        _scan(list(modules))


def choose(contents: Contents, *, forms_group: bool) -> list[str]:
    """Returns the modules to preload. They change only for a new package, as that costs a new fork server."""
    with _lock:
        names = [*contents.modules, *(name for code in contents.code for name in _names_in(code))]
        modules = [*GROUP, *contents.modules] if forms_group else list(contents.modules)
        _scan(modules, trains=bool(_TRAINS.search(" ".join(names))))
        if set(map(_package_of, _wanted)) - set(map(_package_of, _chosen)) - sys.stdlib_module_names:
            _chosen.update(_wanted)
        # Ours and torch come first, since an import that cannot be forked may keep out those that follow it.
        return sorted(_chosen, key=lambda name: not name.startswith(("torch", "reconvene")))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _package_of(name: str) -> str:
    """Returns the top-level package. torch's compiler takes so long to load that it counts as its own."""
    return name if name == COMPILER else name.partition(".")[0]


def _scan(pending: list[str], trains: bool = False) -> None:
    """Notes the libraries among these modules, and those that the user's among them refer to."""
    for name in pending:
        if name in _scanned or name == "__main__":
            continue
        if imports.is_users(name):
            _scanned.add(name)
            pending += _referred_to_by(name)
            trains = trains or _mentions_training(imports.file_of(name))
        elif name in GROUP or (imports.file_of(name) and all(map(str.isidentifier, name.split(".")))):
            _wanted[name] = None
    if trains and any(name.partition(".")[0] == "torch" for name in _wanted):
        _wanted[COMPILER] = None


def _referred_to_by(name: str) -> Iterator[str]:
    yield name.rpartition(".")[0]
    for value in list(imports.namespace_of(sys.modules[name]).values()):
        if issubclass(type(value), types.ModuleType):
            yield str(imports.namespace_of(value).get("__name__"))
        elif issubclass(type(value), type | types.FunctionType):
            yield str(value.__module__)


@functools.cache
def _mentions_training(path: str) -> bool:
    with log.suppress(OSError), open(path, errors="replace") as file:
        return path.endswith(".py") and bool(_TRAINS.search(file.read()))
    return False
