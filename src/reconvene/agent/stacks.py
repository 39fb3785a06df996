"""Reads the stacks of this node's workers, and says what each is doing."""

import asyncio
import socket
import subprocess
from collections.abc import Collection, Sequence

from reconvene import log
from reconvene.agent import failures, subprocesses
from reconvene.agent.worker import Worker
from reconvene.diagnosis import classify, stack_dump
from reconvene.diagnosis.stack_dump import Awaited, StackDump
from reconvene.ipc import framing
from reconvene.ipc.commands import python_command
from reconvene.membership import stack_groups
from reconvene.membership.stack_groups import RankActivity, StackGroup

DEADLINE = 10.0
MAX_ANSWER = 1024 * 1024


async def dump(workers: Sequence[Worker], *, with_loaders: bool = False) -> dict[Worker, StackDump]:
    """Returns each worker's stack, or why it could not be read."""
    found = dict.fromkeys(workers, StackDump(error=f"it could not be read within {DEADLINE:g} s"))
    if not workers:
        return found
    main = stack_dump.main_with_loaders if with_loaders else stack_dump.main
    with log.suppress(OSError, ValueError):
        reader = await asyncio.create_subprocess_exec(
            *python_command(main, *(worker.pid for worker in workers)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            limit=MAX_ANSWER,
        )
        assert reader.stdout
        async with subprocesses.deadline(reader, DEADLINE):
            for worker in workers:
                found[worker] = framing.decode(await reader.stdout.readline(), StackDump)
            await reader.wait()
    return found


async def grouped(workers: Collection[Worker]) -> tuple[StackGroup, ...]:
    """Groups the workers by their stacks, without those that have failed, or lost a peer and said so."""
    dumps = await dump([worker for worker in workers if worker.alive], with_loaders=True)
    groups = []
    for worker in workers:
        if not _has_failed(worker):
            found = dumps[worker] if worker.alive else StackDump()
            activity, stack = _activity(worker, found)
            holds_gil = found.holds_gil and activity is RankActivity.BUSY
            where = (socket.gethostname(), worker.local_rank, worker.child.pid)
            groups.append(StackGroup((worker.rank,), activity, stack, *where, holds_gil))
    return stack_groups.at_most(stack_groups.MAX_PER_NODE, stack_groups.fold(groups))


def _has_failed(worker: Worker) -> bool:
    if classify.is_symptom(worker.status_file.parting_exception):
        return True
    return bool(
        worker.status and worker.status.lost_peer_error if worker.alive else worker.child.exit_code.result()
    )


def _activity(worker: Worker, found: StackDump) -> tuple[RankActivity, str]:
    trace = worker.status_file.parting_exception
    if trace and not classify.is_symptom(trace):
        return RankActivity.RAISED, failures.shortened(trace)
    if not worker.alive:
        return RankActivity.EXITED, ""
    if found.is_stopped:
        return RankActivity.FROZEN, found.text
    if found.error:
        return RankActivity.UNSEEN, found.error
    is_waiting = found.is_waiting or found.awaits is Awaited.CALLER
    return RankActivity.WAITING if is_waiting else RankActivity.BUSY, found.text
