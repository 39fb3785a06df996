"""Turns `python -u script.py` into the fork server, just before Python would run the script.

The agent puts this folder first on PYTHONPATH. Only a forked worker returns from this import, and
the interpreter then runs the script itself. That is why `__main__`, tracebacks, exit codes and
shutdown need no imitation.
"""

import os
import sys


def _run_fork_server() -> None:
    here = os.path.dirname(__file__)
    sys.path.remove(here)
    del os.environ["PYTHONPATH"]
    if (users_path := os.environ.pop("RECONVENE_USERS_PYTHONPATH", None)) is not None:
        os.environ["PYTHONPATH"] = users_path

    import site

    ours = sys.modules.pop(__name__)
    site.execsitecustomize()
    sys.modules.setdefault(__name__, ours)
    if site.ENABLE_USER_SITE:
        site.execusercustomize()

    loaded_by_python = set(sys.modules)
    sys.path.append(os.path.normpath(os.path.join(here, *[os.pardir] * 3)))
    from reconvene.forkserver import server

    sys.path.pop()
    server.main(loaded_by_python)


try:
    _run_fork_server()
except BaseException:
    # Python would report this and go on to run the script, in a process that is no worker.
    sys.excepthook(*sys.exc_info())
    os._exit(1)
