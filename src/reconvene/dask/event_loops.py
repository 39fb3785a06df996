"""The event loops on which our clients, schedulers and workers run."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

from distributed.config import get_loop_factory
from tornado.ioloop import IOLoop

from reconvene import log
from reconvene.dask.settings import CLOSE_DEADLINE

START_DEADLINE = 60.0

T = TypeVar("T")


def run(main: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine on a new event loop, of the kind that Dask's settings ask for."""
    return _run(main, get_loop_factory())


@contextlib.contextmanager
def in_background() -> Iterator[IOLoop]:
    """Runs an event loop in a thread for as long as the block lasts.

    Dask's `LoopRunner` goes on until each client lets it go, which one that lost its scheduler never does.
    """
    started: concurrent.futures.Future[IOLoop] = concurrent.futures.Future()
    done: concurrent.futures.Future[None] = concurrent.futures.Future()

    async def serve() -> None:
        started.set_result(IOLoop.current())
        await asyncio.wrap_future(done)

    factory = get_loop_factory()  # Here, so that a wrong setting raises in the caller's thread.
    thread = threading.Thread(target=_run, args=[serve(), factory], name="reconvene-dask-loop", daemon=True)
    thread.start()
    try:
        if not concurrent.futures.wait([started], START_DEADLINE).done:
            raise TimeoutError(f"Dask's event loop did not start within {START_DEADLINE:g} s")
        yield started.result()
    finally:
        done.set_result(None)
        thread.join(CLOSE_DEADLINE)


def _run(main: Coroutine[Any, Any, T], factory: Callable[[], asyncio.AbstractEventLoop] | None) -> T:
    with asyncio.Runner(loop_factory=factory) as runner:
        runner.get_loop().set_exception_handler(_report)
        return runner.run(main)


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # Dask leaves the timer of a lost stream running, and it may expire in the loop's last iteration.
    if loop.is_closed() and isinstance(error := context.get("exception"), TimeoutError):
        log.swallowed(error)
    else:
        loop.default_exception_handler(context)
