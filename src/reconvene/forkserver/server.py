"""The fork server, which imports the script's libraries once, and then forks workers and stores."""

import os
import signal
import socket
import sys
from typing import NoReturn

from reconvene import log
from reconvene._compat import UnsupportedRelease, cpython, import_values, lightning, linux, process_view
from reconvene.console import STDERR, STDOUT, say
from reconvene.forkserver import hooks, saver, store
from reconvene.forkserver.parent import HANDED_OVER, OWN_LINE, Parent
from reconvene.forkserver.prefork import PreforkPool
from reconvene.forkserver.preload import Preloader, PreloadError
from reconvene.forkserver.reuse import Reuse
from reconvene.forkserver.snapshots import Snapshots
from reconvene.ipc import framing
from reconvene.ipc.commands import boot_path, with_local_rank
from reconvene.ipc.spawn_protocol import (
    ForkRequest,
    ForkSaver,
    ForkStore,
    ForkWorker,
    Outdated,
    Preload,
    Preloaded,
    PreloadFailed,
    Rest,
    Resting,
    ServerRequest,
)

# What `ps` shows for the fork server and for its forks that are no workers.
TITLE = "reconvene-fork-server"
MAX_HELD_OUTPUT = 16 * 1024 * 1024


def main(loaded_by_python: set[str], has_used_random: bool) -> None:
    """Runs the fork server. It returns only in a worker, which then runs the script."""
    os.set_inheritable(HANDED_OVER, False)
    agent = socket.socket(fileno=HANDED_OVER)
    output = _HeldOutput()
    server = _ForkServer(agent, framing.receive(agent, Preload)[0], output)
    try:
        if has_used_random:  # Before we could watch, so a seed cannot be told from a draw.
            raise PreloadError("`import sitecustomize`: it uses the generator of `random`")
        server.run(set(sys.modules) - loaded_by_python)
    except (PreloadError, UnsupportedRelease) as error:
        output.release()
        is_about_import = isinstance(error, PreloadError)
        framing.send(
            agent, PreloadFailed(f"warm start stops before {error}" if is_about_import else str(error))
        )
        cpython.run_exit_handlers()
        os._exit(0)


class _ForkServer:
    """This process from its request to preload on, and then each worker until its script begins."""

    def __init__(self, agent: socket.socket, request: Preload, output: "_HeldOutput") -> None:
        self._agent = agent
        self._output = output
        self._preloader = Preloader(request, Snapshots(output.descriptors))
        # What a cold worker would be started with.
        self._arguments, self._variables, self._folder = list(sys.orig_argv), dict(os.environ), os.getcwd()
        self._program = self._arguments[: len(self._arguments) - len(request.arguments)]

    def run(self, our_modules: set[str]) -> None:
        """Preloads and serves. It returns only in a worker."""
        self._preloader.run(our_modules, self._serve, self._start_cold)

    def _serve(self, preloaded: Preloaded) -> None:
        output = self._output.release()
        process_view.show([TITLE], self._variables)
        parent = Parent(self._agent)
        reuse = Reuse(self._preloader, preloaded, b"".join(output.values()))
        parent.reply(preloaded)
        match self._fork_on_request(parent, reuse):
            case ForkStore():
                store.serve(HANDED_OVER)
            case ForkSaver():
                saver.main()
            case ForkWorker() as request:
                self._show_as_worker(request)
                _become_worker(request, self._preloader.modules_with_rank, output)
            case None:
                os.kill(os.getpid(), signal.SIGKILL)  # Libraries' exit handlers belong to the workers.

    def _fork_on_request(self, parent: Parent, reuse: Reuse) -> ForkRequest | None:
        """Returns the request in each child, and None in the server once no agent is left."""
        reseed = self._preloader.generators.reseed
        pool = PreforkPool(parent, self._preloader.prefork_size, reseed)
        request: ServerRequest
        with log.suppress(EOFError):
            while True:
                if not parent.wait_for_request(pool.next_fork_in):
                    if handed_over := pool.grow():
                        return handed_over
                    continue
                request, descriptors = framing.receive(parent.agent, ServerRequest)
                if isinstance(request, Preload | Rest):
                    pool.close()  # Its processes have the last job's variables and streams.
                    if isinstance(request, Rest):
                        parent.reply(self._rest(reuse))
                    else:
                        parent.reply(self._turn_to(request, descriptors, reuse))
                    pool = PreforkPool(parent, self._preloader.prefork_size, reseed)
                elif not pool.hand_over(request, descriptors) and parent.fork(request, descriptors):
                    reseed()
                    pool.close()
                    return request
        return None

    def _rest(self, reuse: Reuse) -> Resting:
        if problem := reuse.reason_not_to_rest():
            return Resting(problem)
        reuse.rest()
        self._variables, self._preloader.prefork_size = {}, 0
        process_view.show([TITLE], {})
        return Resting()

    def _turn_to(self, request: Preload, streams: list[int], reuse: Reuse) -> Preloaded | Outdated:
        for target, descriptor in enumerate(streams):
            os.dup2(descriptor, target)
            os.close(descriptor)
        self._arguments = [*self._program, *request.arguments]
        self._variables = dict(request.variables)
        process_view.show([TITLE], self._variables)
        return reuse.turn_to(request)

    def _show_as_worker(self, request: ForkWorker) -> None:
        """Has /proc show what a cold worker would have been started with."""
        if request.local_rank is not None:
            self._arguments = with_local_rank(self._arguments, request.local_rank)
        changed = {**self._variables, **request.changes}
        self._variables = {name: value for name, value in changed.items() if value is not None}
        process_view.show(self._arguments, self._variables)

    def _start_cold(self, reason: str) -> NoReturn:
        """Starts this worker over without anything preloaded. None of the user's code has run yet."""
        say(f"rank {self._variables.get('RANK')} starts cold: {reason}")
        cpython.run_exit_handlers()
        os.chdir(self._folder)
        path = boot_path(self._variables.get("PYTHONPATH"))
        os.execve(sys.executable, self._arguments, {**self._variables, "PYTHONPATH": path})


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
    import_values.make_folders()
    for descriptor, text in output.items():
        with log.suppress(OSError), open(descriptor, "wb", closefd=False) as stream:
            stream.write(text)


class _HeldOutput:
    """Collects what imports print, for each worker to repeat. Our own lines are let through.

    A terminal stays in place, as libraries look for one.
    """

    def __init__(self) -> None:
        self._originals = {each: os.dup(each) for each in (STDOUT, STDERR) if not os.isatty(each)}
        self._files = {each: linux.memory_file("output") for each in self._originals}
        self.descriptors = list(self._files.values())
        for descriptor, file in self._files.items():
            os.dup2(file, descriptor)

    def release(self) -> dict[int, bytes]:
        """Puts the streams back, and returns what was printed, by descriptor."""
        output: dict[int, bytes] = {}
        while self._files:
            descriptor, file = self._files.popitem()
            output[descriptor] = os.pread(file, MAX_HELD_OUTPUT, 0)
            os.dup2(self._originals[descriptor], descriptor)
            os.close(self._originals[descriptor])
            os.close(file)
        if STDERR in output:
            for line in OWN_LINE.findall(output[STDERR]):
                os.write(STDERR, line)
            output[STDERR] = OWN_LINE.sub(b"", output[STDERR])
        return dict(sorted(output.items()))
