"""Runs the user's script that lists the hosts."""

import asyncio
import os
import subprocess
import tempfile

from reconvene.agent import subprocesses
from reconvene.errors import UsageError
from reconvene.ssh import hosts

INTERVAL = 1.0
DEADLINE = 20.0


async def discover(command: str) -> hosts.Hosts:
    """Raises UsageError if it fails, hangs, or prints a line that cannot be read."""
    # Files, since what the script leaves running would keep a pipe open.
    with tempfile.TemporaryFile() as printed, tempfile.TemporaryFile() as complaints:
        process = await asyncio.create_subprocess_shell(
            command, stdin=subprocess.DEVNULL, stdout=printed, stderr=complaints, start_new_session=True
        )
        try:
            async with subprocesses.deadline(process, DEADLINE):
                await process.wait()
        except TimeoutError:
            raise UsageError(f"the discovery script did not end within {DEADLINE:g} s") from None
        if process.returncode:
            last = os.pread(complaints.fileno(), hosts.MAX_TEXT, 0).decode(errors="replace").splitlines()[-1:]
            raise UsageError(
                ": ".join([f"the discovery script exited with {process.returncode}", *last])[:500]
            )
        data = os.pread(printed.fileno(), hosts.MAX_TEXT + 1, 0)
    return hosts.of_lines(data, "the discovery script's output", add_up=False)
