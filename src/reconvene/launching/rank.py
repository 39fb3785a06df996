"""The life of a rank: load, form the group, set up, a barrier, the function, a barrier, tear down."""

import contextlib
import faulthandler
import linecache
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Any, BinaryIO, NoReturn

from reconvene import console, log
from reconvene._compat import cpython, tracebacks
from reconvene._compat.linux import IS_LINUX
from reconvene._compat.torch import launcher
from reconvene.forkserver import heap
from reconvene.forkserver.parent import HANDED_OVER
from reconvene.ipc import status_file
from reconvene.ipc.worker_protocol import LINK_VARIABLE
from reconvene.launching import faults, imports, rank_coverage, rank_protocol, serialization, stacks
from reconvene.launching.payload import Raised, RankOptions, RankSpec, Work
from reconvene.launching.rank_protocol import CallerConnection, RankPhase, Reached, now
from reconvene.text import traceback_within
from reconvene.worker import run_path

MAX_TRACE = 256 * 1024


def main() -> NoReturn:
    """Takes over the caller's surroundings, does the work that it sends, and exits."""
    caller = CallerConnection(HANDED_OVER)
    spec_file, work_file, stack_file = caller.call(Reached(RankPhase.LOADING))[1]
    faulthandler.enable(stack_file)
    faulthandler.register(stacks.SIGNAL, stack_file, chain=True)
    with spec_file:
        spec: RankSpec = serialization.unpack(spec_file, in_rank=True)
    os.chdir(spec.folder)
    sys.path[:], sys.argv[:] = spec.path, spec.argv
    sys.meta_path.insert(0, imports.CallersModules(spec.modules, spec.hooks.loader))
    linecache.cache.update(spec.sources)
    if spec.main_file:  # What the function spawns looks there for the script's classes.
        sys.modules["__main__"].__file__ = spec.main_file
    rank = RankProcess(caller, spec)
    with rank_coverage.measured(spec.coverage, caller), spec.hooks.open(caller):
        rank.run(work_file)
    rank.exit()


class RankProcess:
    """This process, as one rank of its caller's group."""

    def __init__(self, caller: CallerConnection, spec: RankSpec) -> None:
        self._caller = caller
        self._spec = spec
        self._status_file = status_file.own()  # Now, as the function may change the variable that names it.
        self._status = 0
        self._pid = os.getpid()

    def run(self, work_file: BinaryIO) -> None:
        """Goes through all phases, and reports the first exception to the caller."""
        try:
            with contextlib.ExitStack() as cleanup:
                try:
                    self._work(work_file, cleanup)
                except BaseException as error:  # Before the teardown, which may wait for a peer.
                    self._report(error)
        except BaseException as error:
            self._report(error)

    def exit(self) -> NoReturn:
        """Exits as Python would, but leaves torch's modules and operators whole, which saves much time."""
        if not self._status:
            cpython.join_threads()
        heap.leave_operators_registered()
        if IS_LINUX and "torch.distributed" in sys.modules:
            from reconvene.recovery.gloo import reset_gloo_on_close

            reset_gloo_on_close()
        cpython.run_exit_handlers()
        console.flush()
        os._exit(self._status)

    def _work(self, work_file: BinaryIO, cleanup: contextlib.ExitStack) -> None:
        caller, options = self._caller, self._spec.options
        work, planned = _load(work_file)
        caller.tell(Reached(RankPhase.FORMING))
        launcher.keep_formations_apart()
        if options.init:
            _form_group(options, self._spec.secret)
        caller.tell(Reached(RankPhase.SETTING_UP))
        work.set_up(cleanup)
        answer, _ = caller.call(Reached(RankPhase.READY))
        if not isinstance(answer, rank_protocol.Begin):
            return
        armed = {index: planned[index] for index in answer.faults}
        faults.arm(armed, lambda index: caller.call(rank_protocol.FaultDue(index)))
        try:
            result = work.run()
        finally:
            if armed:
                faults.disarm()
        self._spec.hooks.check()
        _ask_for_plain_restarts()
        with _packed_result(result) as file:
            caller.call(rank_protocol.Returned(_rank_and_size() if options.may_restart else None), file)

    def _report(self, error: BaseException) -> None:
        if self._status:
            log.swallowed(error)
            return
        time, hooks = now(), self._spec.hooks
        exits_with = error.code if isinstance(error, SystemExit) else None
        self._status = (isinstance(exits_with, int) and exits_with % 256) or 1
        if os.getpid() != self._pid:  # The function has forked, and this is the child.
            os._exit(0 if isinstance(error, SystemExit) and not exits_with else self._status)
        sys.last_value = error  # Exit handlers take this for an uncaught exception.
        error.__traceback__ = stacks.from_the_users_frame(error.__traceback__)
        trace = traceback_within(MAX_TRACE, tracebacks.formatted(error))
        summary = traceback.format_exception_only(error)[-1 if isinstance(error, SyntaxError) else 0].strip()
        lost = [_is_lost_peer(each) for each in (error, error.__context__) if each is not None]
        raised = Raised(
            time,
            summary,
            trace,
            is_lost_peer=lost[0],
            has_lost_peer=any(lost),
            is_exit=isinstance(error, SystemExit | KeyboardInterrupt),
            is_mistake=type(error) in (ValueError, AssertionError),
            is_minor=hooks.is_minor(error),
            rendering=hooks.render(error),
        )
        # The agent reads the traceback from either place.
        if self._spec.options.may_restart:
            os.write(2, trace.encode(errors="backslashreplace"))
            run_path.record(summary, trace)
        elif self._status_file:
            self._status_file.write_traceback(status_file.TRACE_AT, error)
        with serialization.pack(raised) as report, serialization.pack(_portable(error)) as exception:
            self._caller.tell(rank_protocol.ErrorReport(), report, exception)


def _load(file: BinaryIO) -> tuple[Work, Sequence[faults.Fault]]:
    imports.in_progress = True
    with file:
        work, planned = serialization.unpack(file, in_rank=True)
    imports.in_progress = False
    return work, planned


def _form_group(options: RankOptions, secret: str) -> None:
    """Calls `rc.init`, so that the function may do so too. That ends with an exchange among all ranks."""
    import torch

    from reconvene.recovery import runtime, startup
    from reconvene.recovery.pickles import signing

    if not options.may_restart:
        del os.environ[LINK_VARIABLE]  # No worker would be replaced, so none is to wait for that.
        signing.use_secret(secret)
    uses_gpus = options.backend is None or "nccl" in options.backend
    if uses_gpus and torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    startup.init(options.backend)
    if not runtime.current().has_placeholder_group:
        _ask_for_plain_restarts()


def _rank_and_size() -> tuple[int, int] | None:
    """Returns this rank's place, which a recovery may have changed, or None if a test has spoiled it."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else None


def _ask_for_plain_restarts() -> None:
    """Has the agent restart this rank and not heal it, until it enters an elastic function, if ever."""
    if (runtime := sys.modules.get("reconvene.recovery.runtime")) and runtime.is_started():
        runtime.current().update_status(can_heal=False)


def _is_lost_peer(error: BaseException) -> bool:
    if "torch.distributed" not in sys.modules:
        return False
    from reconvene.recovery.errors import is_lost_connection

    return is_lost_connection(error)


def _packed_result(result: object) -> BinaryIO:
    try:
        return serialization.pack(result)
    except Exception as error:
        raise TypeError(f"the function's result cannot be sent to the caller: {error!r}") from None


def _portable(error: BaseException) -> object:
    """Returns what the caller can unpickle the same exception from, or None."""
    for candidate in (error, _WithoutInit(error)):
        with log.suppress(Exception):
            copy = serialization.round_trip(candidate, in_rank=True)
            if type(copy) is type(error) and str(copy) == str(error):
                return candidate
    return None


class _WithoutInit:
    """Pickles an exception whose `__init__` takes other arguments than its `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self._error), self._error.args), vars(self._error)


def _rebuild(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = arguments
    return error
