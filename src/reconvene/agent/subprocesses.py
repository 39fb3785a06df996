"""Puts a deadline on a short command that the launcher runs for itself."""

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator

from reconvene import log

# A process that is stuck in a driver or on a file system outlasts SIGKILL.
KILL_DEADLINE = 1.0


@contextlib.asynccontextmanager
async def deadline(process: asyncio.subprocess.Process, seconds: float) -> AsyncIterator[None]:
    """Raises TimeoutError if the block takes too long, and kills the process if the block leaves it running.

    The process must have been started in a new session.
    """
    try:
        async with asyncio.timeout(seconds):
            yield
    finally:
        if process.returncode is None:
            # It may have just ended. An error here would replace a cancellation, and the task would go on.
            with log.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with log.suppress(TimeoutError):
                async with asyncio.timeout(KILL_DEADLINE):
                    await process.wait()
