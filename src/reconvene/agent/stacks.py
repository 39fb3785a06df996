"""Where this node's workers stand."""

import asyncio
import contextlib
import socket
import subprocess
from collections.abc import Collection, Sequence

import msgspec

from reconvene.agent import commands, failures
from reconvene.agent.worker import Worker
from reconvene.membership import sightings
from reconvene.membership.sightings import Doing, Sighting
from reconvene.processes import python_calling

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
    command = [*python_calling("reconvene.processes.spy", "main()"), *(str(each.pid) for each in workers)]
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
        spy = await asyncio.create_subprocess_exec(
            *command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            limit=MAX_ANSWER,
        )
        assert spy.stdout
        async with commands.deadline(spy, DEADLINE):
            for worker in workers:
                found[worker] = msgspec.json.decode(await spy.stdout.readline(), type=Glimpse)
            await spy.wait()
    return found


async def sight(workers: Collection[Worker]) -> tuple[Sighting, ...]:
    """Without those that have failed, or lost a peer and said so."""
    glimpses = await glimpse([worker for worker in workers if worker.alive])
    seen = []
    for worker in workers:
        has_failed = (
            worker.status and worker.status.broken if worker.alive else worker.child.exit_code.result()
        )
        if not has_failed and not failures.is_symptom(worker.slate.trace):
            look = glimpses[worker] if worker.alive else Glimpse()
            doing, stack = _doing(worker, look)
            holds_gil = look.holds_gil and doing is Doing.BUSY
            where = (socket.gethostname(), worker.local_rank, worker.child.pid)
            seen.append(Sighting((worker.rank,), doing, stack, *where, holds_gil))
    return sightings.at_most(sightings.MAX_PER_NODE, sightings.fold(seen))


def _doing(worker: Worker, look: Glimpse) -> tuple[Doing, str]:
    if not worker.alive:
        return Doing.EXITED, ""
    if (trace := worker.slate.trace or worker.slate.pending) and not failures.is_symptom(trace):
        return Doing.RAISED, failures.shortened(trace)
    if look.is_stopped:
        return Doing.FROZEN, look.stack
    if look.trouble:
        return Doing.UNSEEN, look.trouble
    return Doing.WAITING if look.is_waiting else Doing.BUSY, look.stack
