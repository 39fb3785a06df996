"""The fork server's environment variables, from one job to the next."""

import ctypes
import os
import re
from collections.abc import Mapping, Set

from reconvene._compat.linux import libc

# Variables that Python, the loader or libraries read as they start, where we cannot see it.
_READ_UNSEEN = re.compile(
    r"PYTHON|LD_|GLIBC_|MALLOC_|LC_|LANG$|TZ$|G?OMP_|KMP_|MKL|OPENBLAS_|DNNL_|ONEDNN_|ATEN_|C10_|GLOG_"
    r"|TORCH_|PYTORCH_|TQDM_|DASK_|UCXX?_|RAPIDS_|LOGLEVEL$|CUDA_|NPY_|ARROW_|FSSPEC_|NETWORKX_"
    r"|(?i:\w+_proxy)$"
)
# These differ for each job. A library that reads one at import asks only whether it is set.
_LABELS = {"TORCHELASTIC_RUN_ID", "PYTEST_CURRENT_TEST"}
# What shells, terminals, ssh and launchers change by themselves, and no compiled library reads as it loads.
_BOOKKEEPING = re.compile(
    r"(_|OLDPWD|PWD|SHLVL|WINDOWID|STY|WINDOW|ROLE_NAME|LOCAL_WORLD_SIZE|LOCAL_SIZE)$"
    r"|SSH_|TMUX|XDG_SESSION_|I?TERM_SESSION_|GNOME_TERMINAL_|VSCODE_|PET_|TORCHELASTIC_|RECONVENE_"
)

_getenv = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", libc))


def is_read_unseen(name: str) -> bool:
    """Tells whether a variable is known to be read as Python or a library starts."""
    return bool(_READ_UNSEEN.match(name))


class JobVariables:
    """Knows the last job's variables by their hashes alone, so that it need not hold on to its secrets."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._hashes = _hashes(variables)
        self._dropped: set[str] = set()

    def first_change(self, variables: Mapping[str, str], read: Set[str], scripts_own: Set[str] | None) -> str:
        """Returns why the imports could have gone another way with these variables, or "".

        No one sees what compiled code reads. So if `scripts_own` is given, any other variable counts too.
        """
        changed = sorted(self._changed(variables) - _LABELS)
        for name in changed:
            if name in read or is_read_unseen(name):
                return f"{name} has changed, which is read at import"
        for name in changed:
            if scripts_own is not None and name not in scripts_own and not _BOOKKEEPING.match(name):
                return f"{name} has changed, which compiled code may read at import"
        return ""

    def drop(self) -> None:
        """Takes the job's variables out of the environment, and leaves those that imports have set."""
        for name, value in list(os.environ.items()):
            if self._hashes.get(name) == hash(value) and _getenv(os.fsencode(name)) == os.fsencode(value):
                del os.environ[name]
                self._dropped.add(name)

    def turn_to(self, variables: Mapping[str, str]) -> None:
        """Makes the environment what the same imports would have made of another job's."""
        for name in sorted(self._dropped | self._changed(variables)):
            if name in variables:
                os.environ[name] = variables[name]
            else:
                os.environ.pop(name, None)
        self._hashes, self._dropped = _hashes(variables), set()

    def _changed(self, variables: Mapping[str, str]) -> set[str]:
        return {name for name, _ in self._hashes.items() ^ _hashes(variables).items()}


def _hashes(variables: Mapping[str, str]) -> dict[str, int]:
    return {name: hash(value) for name, value in variables.items()}
