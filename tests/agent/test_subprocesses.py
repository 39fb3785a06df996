"""The short commands that an agent runs for itself."""

import asyncio
import os
import signal
import sys
import types

import psutil
import pytest

from reconvene.agent import numa, stacks
from reconvene.schedulers import slurm
from reconvene.ssh import discovery
from tests.support import DEADLINE, until


class Worker(types.SimpleNamespace):
    __hash__ = object.__hash__


@pytest.mark.parametrize("has_ended", [False, True], ids=["while it runs", "just as it ends"])
@pytest.mark.parametrize(
    "call",
    [
        lambda: stacks.dump([Worker(pid=os.getpid())]),
        lambda: slurm._nodes_left("1"),
        lambda: numa._pci_addresses({}),
        lambda: discovery.discover("true"),
    ],
    ids=["stacks", "squeue", "devices", "discovery"],
)
def test_a_cancellation_is_never_lost_and_ends_the_command(monkeypatch, call, has_ended):
    """The tasks that repeat these would otherwise keep their agent from ever exiting."""

    async def main():
        started, real = asyncio.get_running_loop().create_future(), asyncio.create_subprocess_exec

        async def start_sleep(*_, **options):
            started.set_result(process := await real("sleep", "1000", **options))
            return process

        monkeypatch.setattr(asyncio, "create_subprocess_exec", start_sleep)
        monkeypatch.setattr(asyncio, "create_subprocess_shell", start_sleep)
        task = asyncio.create_task(call())
        process = await started
        task.cancel()
        if has_ended:  # The loop stands still meanwhile, so asyncio has not heard of it.
            os.kill(process.pid, signal.SIGKILL)
            until(lambda: is_over(process.pid), "the command to end")
        await asyncio.wait([task], timeout=DEADLINE)
        assert task.cancelled()
        await process.communicate()
        assert process.returncode == -signal.SIGKILL

    asyncio.run(main())


def is_over(pid):
    if sys.version_info < (3, 12):  # A thread reaps it, which later releases leave to the loop.
        return not psutil.pid_exists(pid)
    return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
