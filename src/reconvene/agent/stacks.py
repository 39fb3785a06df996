"""Where this node's workers stand."""

import asyncio
import socket
import subprocess
from collections.abc import Collection, Sequence

import msgspec

from reconvene import log
from reconvene.agent import failures, subprocesses
from reconvene.agent.worker import Worker
from reconvene.diagnosis import stack_dump
from reconvene.ipc.commands import python_command
from reconvene.membership import stack_groups
from reconvene.membership.stack_groups import RankActivity, StackGroup

DEADLINE = 10.0
MAX_ANSWER = 1024 * 1024


class Glimpse(msgspec.Struct, frozen=True):
    stack: str = ""
    exact: tuple[tuple[str, int], ...] = ()
    """With every frame."""
    is_waiting: bool = False
    is_stopped: bool = False
    holds_gil: bool = False
    trouble: str = ""


async def glimpse(workers: Sequence[Worker]) -> dict[Worker, Glimpse]:
    found = dict.fromkeys(workers, Glimpse(trouble=f"it could not be read within {DEADLINE:g} s"))
    if not workers:
        return found
    command = [
        *python_command(stack_dump.main),
        *(str(each.pid) for each in workers),
    ]
    with log.suppress(OSError, ValueError, msgspec.DecodeError):
        spy = await asyncio.create_subprocess_exec(
            *command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            limit=MAX_ANSWER,
        )
        assert spy.stdout
        async with subprocesses.deadline(spy, DEADLINE):
            for worker in workers:
                found[worker] = msgspec.json.decode(await spy.stdout.readline(), type=Glimpse)
            await spy.wait()
    return found


async def sight(workers: Collection[Worker]) -> tuple[StackGroup, ...]:
    """Without those that have failed, or lost a peer and said so."""
    glimpses = await glimpse([worker for worker in workers if worker.alive])
    seen = []
    for worker in workers:
        has_failed = (
            worker.status and worker.status.broken if worker.alive else worker.child.exit_code.result()
        )
        if not has_failed and not failures.is_symptom(worker.status_file.trace):
            look = glimpses[worker] if worker.alive else Glimpse()
            doing, stack = _doing(worker, look)
            holds_gil = look.holds_gil and doing is RankActivity.BUSY
            where = (socket.gethostname(), worker.local_rank, worker.child.pid)
            seen.append(StackGroup((worker.rank,), doing, stack, *where, holds_gil))
    return stack_groups.at_most(stack_groups.MAX_PER_NODE, stack_groups.fold(seen))


def _doing(worker: Worker, look: Glimpse) -> tuple[RankActivity, str]:
    if not worker.alive:
        return RankActivity.EXITED, ""
    if (trace := worker.status_file.trace or worker.status_file.pending) and not failures.is_symptom(trace):
        return RankActivity.RAISED, failures.shortened(trace)
    if look.is_stopped:
        return RankActivity.FROZEN, look.stack
    if look.trouble:
        return RankActivity.UNSEEN, look.trouble
    return RankActivity.WAITING if look.is_waiting else RankActivity.BUSY, look.stack
