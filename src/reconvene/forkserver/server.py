"""The fork server, which imports the script's libraries once, and then forks workers and stores."""

import contextlib
import os
import signal
import socket
import sys
from collections.abc import Iterator
from typing import NoReturn

from reconvene import log
from reconvene._compat import UnsupportedRelease, cpython, import_values, lightning, linux, process_view
from reconvene.console import STDERR, STDOUT
from reconvene.forkserver import hooks, saver, store
from reconvene.forkserver.parent import HANDED_OVER, OWN_LINE, Parent
from reconvene.forkserver.prefork import PreforkPool
from reconvene.forkserver.preload import Preloader, PreloadError
from reconvene.ipc import framing
from reconvene.ipc.commands import with_local_rank
from reconvene.ipc.spawn_protocol import ForkRequest, ForkSaver, ForkStore, ForkWorker, Preload, PreloadFailed

# What `ps` shows for the fork server and for its forks that are no workers.
TITLE = "reconvene-fork-server"
MAX_HELD_OUTPUT = 16 * 1024 * 1024


def main(loaded_by_python: set[str], has_used_random: bool) -> None:
    """Runs the fork server. It returns only in a worker, which then runs the script."""
    os.set_inheritable(HANDED_OVER, False)
    agent = socket.socket(fileno=HANDED_OVER)
    arguments, variables = list(sys.orig_argv), dict(os.environ)
    preloader = Preloader(framing.receive(agent, Preload)[0])
    try:
        if has_used_random:  # Before we could watch, so a seed cannot be told from a draw.
            raise PreloadError("`import sitecustomize`: it uses the generator of `random`")
        with _held_output() as output:
            preloaded = preloader.run(set(sys.modules) - loaded_by_python)
    except PreloadError as error:
        _give_up(agent, PreloadFailed(f"warm start stops before {error}", error.safe_imports))
    except UnsupportedRelease as error:
        _give_up(agent, PreloadFailed(str(error)))
    process_view.show([TITLE], variables)
    parent = Parent(agent)
    parent.reply(preloaded)
    match _serve(parent, preloader):
        case ForkStore():
            store.serve(HANDED_OVER)
        case ForkSaver():
            saver.main()
        case ForkWorker() as request:
            _show_as_worker(request, arguments, variables)
            _become_worker(request, preloader.modules_with_rank, output)
        case None:
            os.kill(os.getpid(), signal.SIGKILL)  # Libraries' exit handlers belong to the workers.


def _give_up(agent: socket.socket, reply: PreloadFailed) -> NoReturn:
    framing.send(agent, reply)
    cpython.run_exit_handlers()
    os._exit(0)


def _serve(parent: Parent, preloader: Preloader) -> ForkRequest | None:
    """Forks on request. Returns the request in each child, and None in the server once the agent is gone."""
    pool = PreforkPool(parent, preloader.prefork_size, preloader.generators.reseed)
    request: ForkRequest
    with log.suppress(EOFError):
        while True:
            if parent.wait_for_request(pool.next_fork_in):
                request, descriptors = framing.receive(parent.agent, ForkRequest)
                if not pool.hand_over(request, descriptors) and parent.fork(request, descriptors):
                    preloader.generators.reseed()
                    pool.close()
                    return request
            elif handed_over := pool.grow():
                return handed_over
    return None


def _show_as_worker(request: ForkWorker, arguments: list[str], variables: dict[str, str]) -> None:
    """Has /proc show what a cold worker would have been started with."""
    if request.local_rank is not None:
        arguments = with_local_rank(arguments, request.local_rank)
    changed = {**variables, **request.changes}
    process_view.show(arguments, {name: value for name, value in changed.items() if value is not None})


def _become_worker(request: ForkWorker, modules_with_rank: set[str], output: dict[int, bytes]) -> None:
    """Makes this fork what a cold worker would be after the same imports."""
    # The log need not be configured again, as another LOGLEVEL makes the agent start a new fork server.
    for name, value in request.changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if request.local_rank is not None:
        for arguments in (sys.argv, sys.orig_argv):
            arguments[:] = with_local_rank(arguments, request.local_rank)
    hooks.in_worker()
    cpython.refresh_main_thread_id()
    lightning.refresh_rank(modules_with_rank)
    import_values.refresh(import_values.WITH_VARIABLES)
    for descriptor, text in output.items():
        with log.suppress(OSError), open(descriptor, "wb", closefd=False) as stream:
            stream.write(text)


@contextlib.contextmanager
def _held_output() -> Iterator[dict[int, bytes]]:
    """Collects what imports print, by descriptor, for each worker to repeat. Our own lines are let through.

    A terminal stays in place, as libraries look for one.
    """
    output: dict[int, bytes] = {}
    originals = {each: os.dup(each) for each in (STDOUT, STDERR) if not os.isatty(each)}
    files = {each: linux.memory_file("output") for each in originals}
    for descriptor, file in files.items():
        os.dup2(file, descriptor)
    try:
        yield output
    finally:
        for descriptor, file in files.items():
            output[descriptor] = os.pread(file, MAX_HELD_OUTPUT, 0)
            os.dup2(originals[descriptor], descriptor)
            os.close(originals[descriptor])
            os.close(file)
        if STDERR in output:
            for line in OWN_LINE.findall(output[STDERR]):
                os.write(STDERR, line)
            output[STDERR] = OWN_LINE.sub(b"", output[STDERR])
