"""Imports the script's libraries once, then forks workers and stores for the agent."""

import atexit
import contextlib
import os
import signal
import socket
import sys
from collections.abc import Iterator

from reconvene import log
from reconvene._compat import cpython, linux
from reconvene._compat.torch import releases
from reconvene.forkserver import after_fork, gloo_threads, heap, import_env, pages, preload, reducers, store
from reconvene.forkserver.fork_safety import Watch
from reconvene.forkserver.import_plan import ImportPlan
from reconvene.forkserver.parent import HANDED_OVER, Parent
from reconvene.forkserver.prefork import Standby
from reconvene.forkserver.randomness import Randomness
from reconvene.forkserver.script_analysis import ScriptAnalysis
from reconvene.ipc import status_file, untyped
from reconvene.ipc.commands import with_local_rank
from reconvene.worker import exception_capture

MAX_HELD_OUTPUT = 16 * 1024 * 1024


def main(loaded_by_python: set[str]) -> None:
    """Returns only in a worker."""
    os.set_inheritable(HANDED_OVER, False)
    agent = socket.socket(fileno=HANDED_OVER)
    brief, _ = untyped.receive(agent)
    try:
        with _held_output() as output:
            watch, randomness, survey, findings = _load(brief, set(sys.modules) - loaded_by_python)
    except preload.Tainted as taint:
        untyped.send(agent, {"tainted": str(taint), "safe_steps": taint.safe_steps})
        cpython.run_exit_handlers()
        os._exit(0)
    parent = Parent(agent)
    parent.tell(findings)
    standby = Standby(parent, _forks_ahead(brief, survey))
    for request, descriptors in parent.requests(lambda: standby.wanted_in):
        if not request:
            if not (request := standby.fork(randomness.reseed) or {}):
                continue
        elif "settle_in" in request:
            pages.use_huge_pages()
            parent.tell({})
            continue
        elif standby.hand_over(request, descriptors):
            continue
        elif parent.fork(request, descriptors):
            randomness.reseed()
        else:
            continue
        standby.close()
        if "local_rank" not in request:
            store.serve(HANDED_OVER)
        for name, value in request["environment"].items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})
        for arguments in () if request["literal"] else (sys.argv, sys.orig_argv):
            arguments[:] = with_local_rank(arguments, request["local_rank"])
        if own := status_file.own():
            own.equip()
            exception_capture.watch(own)
        after_fork.repair(watch.cached_rank)
        for descriptor, text in output.items():
            with log.suppress(OSError), open(descriptor, "wb", closefd=False) as stream:
                stream.write(text)
        return
    os.kill(os.getpid(), signal.SIGKILL)  # Libraries' exit handlers belong to the workers.


def _load(
    brief: untyped.Message, ours: set[str]
) -> tuple[Watch, Randomness, ScriptAnalysis, untyped.Message]:
    script, module = brief["script"], brief["module"]
    sys.path[:] = brief["import_path"] or sys.path
    randomness = Randomness()
    atexit.register(gloo_threads.wait_until_idle)  # Before all other handlers, to run after them.
    with (
        heap.frozen_afterwards(randomness.take_stock),
        import_env.like_a_worker(),
        import_env.script_folder_first(script),
    ):
        preload.refuse_shadowing(ours)
        plan = ImportPlan(script=script, module=module)
        survey = ScriptAnalysis(plan)
        main_path = plan.main.path if plan.main else None
        with (
            import_env.main_named(main_path, as_module=bool(module), through_runpy=brief["through_runpy"]),
            randomness,
            Watch(brief["per_worker"]) as watch,
        ):
            remark = preload.preload(plan, survey, brief["preload"], brief["limit"], watch)
        if holds_torch := "torch.distributed" in sys.modules:
            store.stop_reverse_lookups()
            gloo_threads.wait_before_destroying()
            reducers.keep_groups_until_freed()
            releases.repair_gloo()
    findings = {
        "holds_torch": holds_torch,
        "may_use_torch": bool(survey.libraries or brief["preload"] or not plan.main),
        "remark": remark,
        "read": sorted(watch.variables_read),
    }
    return watch, randomness, survey, findings


def _forks_ahead(brief: untyped.Message, survey: ScriptAnalysis) -> int:
    """A recovery needs one worker. So may the function that `rc.launch` runs, which we cannot survey."""
    of_a_restart: int = brief["forks_of_a_restart"]
    if preload.RECOVERY in brief["preload"]:
        return 1
    return min(of_a_restart, 1) if survey.recovers else of_a_restart


@contextlib.contextmanager
def _held_output() -> Iterator[dict[int, bytes]]:
    """What imports print belongs in each worker's stream. Terminals stay, as libraries look for them."""
    output: dict[int, bytes] = {}
    held = {descriptor: linux.memory_file("output") for descriptor in (1, 2) if not os.isatty(descriptor)}
    for descriptor, file in held.items():
        os.dup2(file, descriptor)
    yield output
    for descriptor, file in held.items():
        output[descriptor] = os.pread(file, MAX_HELD_OUTPUT, 0)
        os.close(file)
