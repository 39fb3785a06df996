"""Imports the script's libraries once, then forks workers and stores for the agent."""

import atexit
import contextlib
import os
import signal
import socket
import sys
from collections.abc import Iterator

from reconvene.processes import link, memory_files, pending, releases, slate, store, with_local_rank
from reconvene.processes.parent import HANDED_OVER, Parent
from reconvene.processes.warm import gloo_threads, heap, pages, preload, reducers, repairs, stage
from reconvene.processes.warm.hazards import Watch
from reconvene.processes.warm.plan import Plan
from reconvene.processes.warm.randomness import Randomness
from reconvene.processes.warm.standby import Standby
from reconvene.processes.warm.survey import Survey

MAX_HELD_OUTPUT = 16 * 1024 * 1024


def main(loaded_by_python: set[str]) -> None:
    """Returns only in a worker."""
    os.set_inheritable(HANDED_OVER, False)
    agent = socket.socket(fileno=HANDED_OVER)
    brief, _ = link.receive(agent)
    try:
        with _held_output() as output:
            watch, randomness, survey, findings = _load(brief, set(sys.modules) - loaded_by_python)
    except preload.Tainted as taint:
        link.send(agent, {"tainted": str(taint), "safe_steps": taint.safe_steps})
        atexit._run_exitfuncs()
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
        if own := slate.own():
            own.equip()
            pending.watch(own)
        repairs.repair(watch.cached_rank)
        for descriptor, text in output.items():
            with contextlib.suppress(OSError), open(descriptor, "wb", closefd=False) as stream:
                stream.write(text)
        return
    os.kill(os.getpid(), signal.SIGKILL)  # Libraries' exit handlers belong to the workers.


def _load(brief: link.Message, ours: set[str]) -> tuple[Watch, Randomness, Survey, link.Message]:
    script, module = brief["script"], brief["module"]
    sys.path[:] = brief["import_path"] or sys.path
    randomness = Randomness()
    atexit.register(gloo_threads.wait_until_idle)  # Before all other handlers, to run after them.
    with (
        heap.frozen_afterwards(randomness.take_stock),
        stage.like_a_worker(),
        stage.script_folder_first(script),
    ):
        preload.refuse_shadowing(ours)
        plan = Plan(script=script, module=module)
        survey = Survey(plan)
        main_path = plan.main.path if plan.main else None
        with (
            stage.main_named(main_path, as_module=bool(module), through_runpy=brief["through_runpy"]),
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


def _forks_ahead(brief: link.Message, survey: Survey) -> int:
    """A recovery needs one worker. So may the function that `rc.launch` runs, which we cannot survey."""
    of_a_restart: int = brief["forks_of_a_restart"]
    if preload.RECOVERY in brief["preload"]:
        return 1
    return min(of_a_restart, 1) if survey.recovers else of_a_restart


@contextlib.contextmanager
def _held_output() -> Iterator[dict[int, bytes]]:
    """What imports print belongs in each worker's stream. Terminals stay, as libraries look for them."""
    output: dict[int, bytes] = {}
    held = {descriptor: memory_files.create("output") for descriptor in (1, 2) if not os.isatty(descriptor)}
    for descriptor, file in held.items():
        os.dup2(file, descriptor)
    yield output
    for descriptor, file in held.items():
        output[descriptor] = os.pread(file, MAX_HELD_OUTPUT, 0)
        os.close(file)
