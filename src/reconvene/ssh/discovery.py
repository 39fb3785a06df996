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
    """Returns the hosts that a script lists. Raises UsageError if it fails, hangs or prints a bad line."""
    # Files, since what the script leaves running would keep a pipe open.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        process = await asyncio.create_subprocess_shell(
            command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True
        )
        try:
            async with subprocesses.deadline(process, DEADLINE):
                await process.wait()
        except TimeoutError:
            raise UsageError(f"the discovery script did not end within {DEADLINE:g} s") from None
        if process.returncode:
            lines = os.pread(stderr.fileno(), hosts.MAX_TEXT, 0).decode(errors="replace").splitlines()
            text = ": ".join([f"the discovery script exited with {process.returncode}", *lines[-1:]])
            raise UsageError(text[:500])
        data = os.pread(stdout.fileno(), hosts.MAX_TEXT + 1, 0)
    return hosts.of_lines(data, "the discovery script's output", add_up=False)
