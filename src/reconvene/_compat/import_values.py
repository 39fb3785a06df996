"""Values that libraries compute as they are imported, and that each fork computes again.

Importing this imports none of those libraries.
"""

import functools
import os
import random
import sys
import tempfile
from collections.abc import Callable, Set
from typing import Any

from reconvene._compat import require


def _authkey(module: Any) -> None:
    module.current_process().authkey = os.urandom(32)


def _session(module: Any) -> None:
    module.SESSION_ID = os.urandom(16).hex()


def _future_ids(module: Any) -> None:
    module.Future._uid = os.urandom(16).hex()


def _dummy_indices(module: Any) -> None:
    module.Dummy._base_dummy_index = random.SystemRandom().randint(10**6, 9 * 10**6)


def _copy_of_variables(module: Any) -> None:
    module.BaseHandler.os_environ = module.read_environ()


WITH_ENTROPY: dict[str, Callable[[Any], None]] = {
    "multiprocessing.process": _authkey,
    "multiprocess.process": _authkey,
    "transformers.utils.hub": _session,
    "distributed.client": _future_ids,
    "sympy.core.symbol": _dummy_indices,
}
WITH_VARIABLES: dict[str, Callable[[Any], None]] = {"wsgiref.handlers": _copy_of_variables}
# The `tempfile.TemporaryDirectory` that each of these modules keeps, and the suffix of its name.
WITH_FOLDERS = {
    "wandb.sdk.data_types._private": ("MEDIA_TMP", "wandb-media"),
    "wandb.sdk.artifacts.artifact": ("Artifact._TMP_DIR", "wandb-artifacts"),
}
REPAIRED = frozenset({*WITH_ENTROPY, *WITH_VARIABLES, *WITH_FOLDERS})
_removed: list[tuple[Any, str]] = []
_NAMES = {
    "transformers.utils.hub": "SESSION_ID",
    "distributed.client": "Future._uid",
    "sympy.core.symbol": "Dummy._base_dummy_index",
}


def probe(names: Set[str]) -> None:
    """Raises UnsupportedRelease if one of these modules, which have taken entropy, keeps it elsewhere."""
    for name in names & _NAMES.keys() & sys.modules.keys():
        require(sys.modules[name], _NAMES[name], feature="preloading it")


def remove_folder(module: Any) -> None:
    """Removes the folder of one of `WITH_FOLDERS`. If a release keeps it elsewhere, the watcher sees it."""
    path, suffix = WITH_FOLDERS[module.__name__]
    folder = functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), module)
    if isinstance(folder, tempfile.TemporaryDirectory):
        folder.cleanup()
        _removed.append((folder, suffix))


def make_folders() -> None:
    """Gives this worker its own of each removed folder, in the same object, of which modules hold copies."""
    for folder, suffix in _removed:
        folder.__init__(suffix)


def refresh(repairs: dict[str, Callable[[Any], None]]) -> None:
    """Computes the values again, in those of the modules that are loaded."""
    for name, repair in repairs.items():
        if module := sys.modules.get(name):
            repair(module)
