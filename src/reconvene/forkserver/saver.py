"""Starts the process that saves a node's last commit, forked or executed."""

import importlib
import os
from typing import NoReturn

from reconvene._compat.linux import PR_SET_NAME, prctl
from reconvene.console import say
from reconvene.forkserver.parent import HANDED_OVER


def main() -> NoReturn:
    """Carries out the agent's one order. Libraries' exit handlers belong to the workers, and do not run."""
    try:
        prctl(PR_SET_NAME, b"reconvene-saver")
        # It is named only here, as the agent and the fork server must not load what it does.
        importlib.import_module("reconvene.recovery.checkpoint.saver").serve(HANDED_OVER)
    except BaseException as error:
        say(f"cannot save the last commit: {type(error).__name__}: {error}")
    finally:
        os._exit(0)
