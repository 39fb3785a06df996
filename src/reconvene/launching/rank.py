"""The life of a rank: load, form the group, set up, a barrier, the function, a barrier, tear down."""

import collections
import contextlib
import faulthandler
import linecache
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NoReturn

from reconvene import console, log
from reconvene._compat import cpython
from reconvene._compat.linux import IS_LINUX
from reconvene.forkserver import heap
from reconvene.forkserver.parent import HANDED_OVER
from reconvene.ipc.worker_protocol import LINK_VARIABLE
from reconvene.launching import faults, imports, rank_coverage, serialization, stacks
from reconvene.launching.payload import InitOptions, Raised, RankSpec, Work
from reconvene.launching.rank_protocol import CallerConnection, RankPhase, now
from reconvene.worker import run_path

MAX_TRACE = 256 * 1024


def main() -> NoReturn:
    line = CallerConnection(HANDED_OVER)
    brief_file, work_file, stack_file = line.call({"hello": True})[1]
    faulthandler.enable(stack_file)
    faulthandler.register(stacks.SIGNAL, stack_file, chain=True)
    with brief_file:
        brief: RankSpec = serialization.unpack(brief_file, in_rank=True)
    os.chdir(brief.folder)
    sys.path[:], sys.argv[:] = brief.path, brief.argv
    sys.meta_path.insert(0, imports.Finder(brief.modules, brief.stage.loader))
    linecache.cache.update(brief.sources)
    if brief.main_file:  # What the function spawns looks there for the script's classes.
        sys.modules["__main__"].__file__ = brief.main_file
    rank = Rank(line, brief)
    with rank_coverage.measured(brief.coverage, line), brief.stage.open(line):
        rank.live(work_file)
    rank.exit()


class Rank:
    def __init__(self, line: CallerConnection, brief: RankSpec) -> None:
        self._line = line
        self._brief = brief
        self._status = 0
        self._pid = os.getpid()

    def live(self, work_file: BinaryIO) -> None:
        try:
            with contextlib.ExitStack() as cleanup:
                try:
                    self._work(work_file, cleanup)
                except BaseException as error:  # Before the teardown, which may wait for a peer.
                    self._report(error)
        except BaseException as error:
            self._report(error)

    def exit(self) -> NoReturn:
        """As Python would, but for taking torch's modules and operators apart, which outlasts most tests."""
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
        work, planned = _load(work_file)
        self._line.tell({"phase": RankPhase.FORMING})
        _keep_formations_apart()
        _form(self._brief.manner)
        self._line.tell({"phase": RankPhase.SETTING_UP})
        work.set_up(cleanup)
        orders, _ = self._line.call({"phase": RankPhase.READY})
        if "faults" not in orders:
            return
        armed = {number: planned[number] for number in orders["faults"]}
        faults.arm(armed, lambda number: self._line.call({"strike": number}))
        try:
            result = work.run()
        finally:
            if armed:
                faults.disarm()
        self._brief.stage.check()
        _ask_for_plain_restarts()
        with _packed_result(result) as parcel:
            place = {"rank": os.environ.get("RANK"), "size": os.environ.get("WORLD_SIZE")}
            self._line.call({"phase": RankPhase.RETURNED, **place}, parcel)

    def _report(self, error: BaseException) -> None:
        if self._status:
            return
        moment, stage = now(), self._brief.stage
        exits_with = error.code if isinstance(error, SystemExit) else None
        self._status = (isinstance(exits_with, int) and exits_with % 256) or 1
        if os.getpid() != self._pid:  # The function has forked, and this is the child.
            os._exit(0 if isinstance(error, SystemExit) and not exits_with else self._status)
        sys.last_value = error  # What exit handlers take for an uncaught one.
        error.__traceback__ = stacks.from_the_users_frame(error.__traceback__)
        trace = "".join(traceback.format_exception(error))[-MAX_TRACE:]
        summary = traceback.format_exception_only(error)[-1 if isinstance(error, SyntaxError) else 0].strip()
        lost = [_is_lost_peer(each) for each in (error, error.__context__) if each is not None]
        raised = Raised(
            moment, summary, trace, lost[0], any(lost), stage.is_minor(error), stage.render(error)
        )
        if self._brief.manner.is_judged:
            os.write(2, trace.encode(errors="backslashreplace"))
            run_path.record(summary, trace)
        with serialization.pack(raised) as report, serialization.pack(_portable(error)) as exception:
            self._line.tell({"raised": True}, report, exception)


def _load(file: BinaryIO) -> tuple[Work, Sequence[faults.Fault]]:
    imports.in_progress = True
    with file:
        work, planned = serialization.unpack(file, in_rank=True)
    imports.in_progress = False
    return work, planned


def _form(manner: InitOptions) -> None:
    """With `rc.init`, so that the function may call that too. It ends with an exchange among all ranks."""
    if not manner.init:
        return
    import torch

    from reconvene.recovery import runtime

    if not manner.is_judged:
        del os.environ[LINK_VARIABLE]  # No worker would be replaced, so none is to wait for that.
    uses_gpus = manner.backend is None or "nccl" in manner.backend
    if uses_gpus and torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    runtime.init(manner.backend)
    if not runtime.current().is_alone:
        _ask_for_plain_restarts()


def _keep_formations_apart() -> None:
    """A function may destroy its group and form another. That would find the old addresses in the store."""
    if not (c10d := sys.modules.get("torch.distributed.distributed_c10d")):
        return
    rendezvous = c10d.rendezvous
    formations: collections.Counter[tuple[str, int]] = collections.Counter()

    def with_a_prefix(url: str, *arguments: Any, **keywords: Any) -> Iterator[tuple[Any, int, int]]:
        for store, rank, size in rendezvous(url, *arguments, **keywords):
            formations[url, size] += 1
            # Not the first, which a node without torch loaded this early must be able to join.
            count = formations[url, size] - 1
            yield c10d.PrefixStore(f"{size}/{count}", store) if count else store, rank, size

    vars(c10d)["rendezvous"] = with_a_prefix


def _ask_for_plain_restarts() -> None:
    """Until it enters an elastic function, which this function may never do."""
    if (runtime := sys.modules.get("reconvene.recovery.runtime")) and runtime.is_started():
        runtime.current().update_status(heals=False)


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
    """What the caller can make the same exception from, if anything."""
    for candidate in (error, _Bare(error)):
        with log.suppress(Exception):
            copy = serialization.round_trip(candidate, in_rank=True)
            if type(copy) is type(error) and str(copy) == str(error):
                return candidate
    return None


class _Bare:
    """Goes around an `__init__` whose arguments are not the exception's `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self._error), self._error.args), vars(self._error)


def _rebuild(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = arguments
    return error
