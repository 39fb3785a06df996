"""Imports the script's libraries once, then forks workers and stores for the agent."""

import contextlib
import gc
import os
import signal
import socket
import sys
from collections.abc import Iterator

from reconvene.processes import link, store
from reconvene.processes.parent import HANDED_OVER, Parent
from reconvene.processes.warm import preload, repairs
from reconvene.processes.warm.hazards import Watch
from reconvene.processes.warm.patches import observe
from reconvene.processes.warm.plan import Plan
from reconvene.processes.warm.randomness import Randomness
from reconvene.processes.warm.survey import Survey

# Makes torch.cuda.is_available() leave the driver alone, which could not be forked afterwards.
FORK_SAFE_CUDA_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
MAX_HELD_OUTPUT = 16 * 1024 * 1024


def main(loaded_by_python: set[str]) -> None:
    """Returns only in a worker."""
    os.set_inheritable(HANDED_OVER, False)
    agent = socket.socket(fileno=HANDED_OVER)
    brief, _ = link.receive(agent)
    try:
        with _held_output() as output:
            watch, randomness, remark = _load(brief, set(sys.modules) - loaded_by_python)
    except preload.Tainted as taint:
        link.send(agent, {"tainted": str(taint), "safe_steps": taint.safe_steps})
        os._exit(0)
    parent = Parent(agent)
    parent.tell({"holds_torch": "torch.distributed" in sys.modules, "remark": remark})
    for request, descriptors in parent.requests():
        if not parent.fork(request, descriptors):
            continue
        if "arguments" not in request:
            store.serve(HANDED_OVER)
        os.environ.update(request["environment"])
        if count := len(request["arguments"]):
            sys.argv[-count:] = sys.orig_argv[-count:] = request["arguments"]
        randomness.reseed()
        repairs.repair(watch.cached_rank)
        for descriptor, text in output.items():
            with contextlib.suppress(OSError), open(descriptor, "wb", closefd=False) as stream:
                stream.write(text)
        return
    os.kill(os.getpid(), signal.SIGKILL)  # Libraries' exit handlers belong to the workers.


def _load(brief: link.Message, ours: set[str]) -> tuple[Watch, Randomness, str]:
    script = brief["script"]
    if script is None:
        folder = os.getcwd()
    else:
        folder = (
            os.path.abspath(script) if os.path.isdir(script) else os.path.dirname(os.path.realpath(script))
        )
    gc.disable()  # Imports make little garbage, and searching for it takes a tenth of their time.
    with (
        preload.as_the_script_sees_it(None if sys.flags.safe_path else folder, script),
        _fork_safe_cuda_check(),
    ):
        preload.refuse_shadowing(ours)
        plan = Plan(script=script, module=brief["module"])
        survey = Survey(plan)
        with Randomness() as randomness, Watch(brief["per_worker"]) as watch:
            remark = preload.preload(plan, survey, brief["preload"], brief["limit"], watch)
    if "torch.distributed" in sys.modules:
        store.stop_reverse_lookups()
    randomness.take_stock()
    gc.freeze()  # Else each worker's first collection copies every page.
    gc.enable()
    return watch, randomness, remark


@contextlib.contextmanager
def _fork_safe_cuda_check() -> Iterator[None]:
    if FORK_SAFE_CUDA_CHECK in os.environ:
        yield
        return
    os.environ[FORK_SAFE_CUDA_CHECK] = "1"
    written: set[str] = set()
    with observe(type(os.environ), "__setitem__", before=lambda _, name, __: written.add(name)):
        yield
    if FORK_SAFE_CUDA_CHECK not in written:  # Lightning sets it too.
        os.environ.pop(FORK_SAFE_CUDA_CHECK, None)


@contextlib.contextmanager
def _held_output() -> Iterator[dict[int, bytes]]:
    """What imports print belongs in each worker's stream. Terminals stay, as libraries look for them."""
    output: dict[int, bytes] = {}
    held = {descriptor: os.memfd_create("output") for descriptor in (1, 2) if not os.isatty(descriptor)}
    for descriptor, file in held.items():
        os.dup2(file, descriptor)
    yield output
    for descriptor, file in held.items():
        output[descriptor] = os.pread(file, MAX_HELD_OUTPUT, 0)
        os.close(file)
