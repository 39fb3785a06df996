"""Gives a worker that was not forked the same hooks as one that was."""

import os
import sys

from reconvene._compat import process_view
from reconvene.forkserver import hooks, modules
from reconvene.ipc import status_file


def main(loaded_by_python: set[str]) -> None:
    """Installs the hooks, and then forgets those of their modules that the script would not have found."""
    hooks.before_imports()
    hooks.in_worker()
    if own := status_file.own():  # A wrapper may have run another Python before this one.
        own.write(status_file.ENDED_AT, b"\0")
        for offset in (status_file.TRACE_AT, status_file.CAUGHT_AT):
            own.write_traceback(offset, None)
    process_view.show(sys.orig_argv, os.environ)
    ours = set(sys.modules) - loaded_by_python
    packages = {name.partition(".")[0] for name in ours}
    hidden: set[str] = set()
    if not sys.flags.safe_path:
        folder = modules.first_on_path(None if sys.argv[0] in ("", "-", "-c", "-m") else sys.argv[0])
        hidden = {name for name in packages if modules.beside_script(name, folder)}
    if not _is_installed():
        hidden.add("reconvene")
    for name in ours:
        if name.partition(".")[0] in hidden:
            del sys.modules[name]


def _is_installed() -> bool:
    """Tells whether this interpreter finds reconvene by itself, which another than the agent's may not."""
    finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
    return any(finder.find_spec("reconvene", None) for finder in finders)
