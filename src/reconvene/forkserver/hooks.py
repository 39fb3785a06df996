"""What every Python worker gets, warm or cold, so that it ends cleanly and its failure can be explained."""

import atexit
from typing import Any

from reconvene._compat.torch import releases, warm_start
from reconvene.forkserver.after_import import after_import
from reconvene.forkserver.store import stop_reverse_lookups
from reconvene.ipc import caught_exceptions, status_file
from reconvene.worker import collective_log, gloo_threads


def before_imports() -> None:
    """Installs the hooks that forks can share. It must come before the script's first import."""
    atexit.register(gloo_threads.wait_until_idle)  # Registered first, so that it runs last.
    caught_exceptions.install()
    after_import("torch.distributed", _patch_torch)


def in_worker() -> None:
    """Installs the hooks that need the worker's own variables."""
    if own := status_file.own():
        own.record_failures()


def _patch_torch(dist: Any) -> None:
    if not dist.is_available():
        return
    stop_reverse_lookups(dist.TCPStore)
    warm_start.wrap(
        "barrier",
        before=[status_file.record_unabsorbed_exception],
        after=[status_file.clear_handled_exception],
        otherwise="a worker that fails and then waits for its peers may not be named as the cause",
    )
    warm_start.wrap(
        "destroy_process_group",
        before=[
            status_file.record_handled_exception,
            warm_start.probe_gloo_threads,
            gloo_threads.wait_until_idle,
        ],
        otherwise="a worker may abort as it ends its group, and a failure may be blamed on its peers",
    )
    collective_log.watch()
    warm_start.keep_groups_until_reducers_are_freed()
    releases.repair_gloo()
