"""Starts workers and stores: forked from the fork server where that is safe, else executed."""

import asyncio
import contextlib
import functools
import os
import re
import shutil
import signal
import socket
import sys
from collections.abc import Callable, Iterator, Mapping

from reconvene import log
from reconvene._compat import linux, pydevd
from reconvene.agent import inheritance, numa
from reconvene.agent.children import Child, ParentConnection, ParentGone, Reaper
from reconvene.agent.environment import Environment
from reconvene.agent.kept_servers import NoKeptServer
from reconvene.agent.logs import uses_terminal
from reconvene.agent.output import Output
from reconvene.agent.streams import Sink, Stream
from reconvene.config.node import NodeConfig
from reconvene.console import STDERR, STDIN, STDOUT
from reconvene.forkserver import modules, saver, store
from reconvene.forkserver.parent import HANDED_OVER, OWN_LINE
from reconvene.forkserver.variables import is_read_unseen
from reconvene.ipc import spawn_protocol as protocol
from reconvene.ipc.commands import FORK_SERVER_VARIABLE, boot_path, python_command
from reconvene.spec import CommandKind

logger = log.get_logger(__name__)

EXIT_HANDLERS_DEADLINE = 10.0
# For a fork server that has its imports behind it, and only looks at their files.
REUSE_DEADLINE = 5.0
# With one of these, OpenMP pins its threads among the CPUs that the process had when it was loaded.
_PINNING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
# As in `${PYTHONPATH:-src}` and `[ -z "$PYTHONPATH" ]`.
_TESTS_PATH = re.compile(rb'\$\{PYTHONPATH:?[-=?+]|-[nvz] +"?\$?\{?PYTHONPATH\b')
MAX_WRAPPER = 1024 * 1024


def _asks_if_path_is_set(argv: list[str]) -> bool:
    """Tells whether a shell would take another turn if we set PYTHONPATH, as the workers' hooks need."""
    text = os.fsencode(" ".join(argv))
    if argv[0] != sys.executable:
        for path in filter(os.path.isfile, [shutil.which(argv[0]) or "", *argv[1:3]]):
            with log.suppress(OSError), open(path, "rb") as file:
                text += file.read(MAX_WRAPPER)
    return bool(_TESTS_PATH.search(text))


def _identity(config: NodeConfig) -> object:
    """Returns what two jobs must have in common to share a fork server."""
    return config.command.argv_prefix(), config.command.arguments, config.spec.preload, config.warm


class _OwnLines(Stream):
    """A stream of which the console gets only the lines that carry one of reconvene's two prefixes."""

    def __init__(self, console: Sink, say: Callable[[str], None]) -> None:
        super().__init__()
        self._log_to, self._say = console, say

    def feed(self, data: bytes) -> None:
        super().feed(data)
        for line in OWN_LINE.findall(data):  # Each was one write, so it is whole.
            if line.startswith(log.PREFIX.encode()):
                self._log_to.write_lines(self, line)
            else:
                self._say(line.decode(errors="replace").removeprefix("reconvene: ").rstrip())


class Spawner:
    """Starts the processes of one job after another, and keeps a fork server for them."""

    def __init__(self, config: NodeConfig, environment: Environment, reaper: Reaper, output: Output) -> None:
        self._config = config
        self._environment = environment
        self._reaper = reaper
        self._output = output
        self._say_once = functools.cache(output.say)
        self._warm = config.warm
        self._server: ParentConnection | None = None
        self._server_process: Child | None = None
        self._server_variables: dict[str, str] = {}
        self._is_inherited = False
        """Whether the fork server is an earlier job's, and has yet to hear of this one."""
        self._preloaded = protocol.Preloaded()
        self._forks: list[Child] = []
        self._cpus: dict[int, list[int]] = {}
        """The CPUs of the workers that --numa-binding binds, by local rank."""
        self._has_chosen_cpus = False

    @property
    def own_pids(self) -> list[int]:
        """The processes that a sweep between generations must keep."""
        return [self._server_process.pid] if self._server_process else []

    def turn_to(self, config: NodeConfig, environment: Environment) -> None:
        """Goes on to another job, and keeps the fork server if a new one would be no different."""
        former, self._config, self._environment = self._config, config, environment
        self._has_chosen_cpus = False
        self._is_inherited = self._server is not None
        may_now_succeed = not self._warm and any(map(is_read_unseen, self._changes()))
        if may_now_succeed or _identity(config) != _identity(former):
            self._start_over()

    def take_over(self, connection: socket.socket, pid: int) -> None:
        """Begins with the fork server that an earlier launch has kept, if a new one would be no different."""
        self._server = ParentConnection("fork server", connection)
        self._server_process, self._is_inherited = self._reaper.adopt(pid), True

    async def give_up_server(self) -> tuple[socket.socket, int]:
        """Has the fork server rest, and returns its connection and pid. Raises NoKeptServer or ParentGone."""
        if not (self._server and self._server_process) or self._server_process.pid != self._preloaded.pid:
            raise NoKeptServer("none was ready when the job ended")
        reply = await self._server.ask(protocol.Rest(), deadline=REUSE_DEADLINE)
        assert isinstance(reply, protocol.Resting)
        if reply.problem:
            raise NoKeptServer(reply.problem)
        given_up = self._server.detach(), self._server_process.pid
        self._server = self._server_process = None
        return given_up

    async def load(self) -> None:
        """Gets a fork server ready, with as many imports as are safe, however long those take."""
        if not self._has_chosen_cpus:
            await self._choose_cpus()
        if self._server and all(child.exit_code.done() for child in self._forks) and self._is_outdated():
            self._start_over()
        if self._server and self._is_inherited:
            await self._reuse(self._server)
        if self._warm and not linux.IS_LINUX:
            self._warm = False
            self._say_once("no warm start, as it needs Linux")
        while self._warm and (self._server is None or self._server.gone):
            try:
                reply = await self._start_server()
            except ParentGone:
                if self._reaper.gone:
                    raise
                reply = protocol.PreloadFailed("warm start stops before an import that ended the process")
            match reply:
                case protocol.Preloaded(pid, warnings=warnings):
                    logger.info("the fork server is ready")
                    self._preloaded, self._server_process = reply, self._reaper.adopt(pid)
                    for warning in warnings:
                        self._output.say(warning)
                case protocol.PreloadFailed(warning):
                    self._output.say(warning)
                    self._warm = False
                    await self._discard_server()

    async def start_worker(
        self, local_rank: int, variables: Mapping[str, str], streams: Mapping[int, int]
    ) -> Child:
        """Starts a worker with these variables of its own. `streams` maps its descriptors to ours."""
        command, cpus = self._config.command, tuple(self._cpus.get(local_rank, ()))
        on_host = self._config.spec.first_local_rank + local_rank
        changes, filled_in = {**self._changes(), **variables}, None if command.is_literal else on_host
        request = protocol.ForkWorker(changes, filled_in, targets=tuple(streams), cpus=cpus, is_worker=True)
        if child := await self._fork(request, streams):
            return child
        argv = command.argv_prefix() + command.arguments_of(on_host)
        users_path = self._environment.job_wide.get("PYTHONPATH")
        if users_path or not _asks_if_path_is_set(argv):
            variables = {**variables, "PYTHONPATH": boot_path(users_path)}
        return await self._execute(pydevd.followed(argv), variables, streams, cpus, is_worker=True)

    async def start_store(self, listener: socket.socket, stderr: int) -> Child:
        """Starts a store on this socket."""
        descriptors = {HANDED_OVER: listener.fileno(), STDERR: stderr}
        request = protocol.ForkStore(targets=tuple(descriptors))
        if self._preloaded.has_torch and (child := await self._fork(request, descriptors)):
            return child
        on_demand = self._server is not None and not self._preloaded.may_use_torch
        return await self._execute(python_command(store.main, on_demand), {}, descriptors)

    async def start_saver(self, connection: socket.socket) -> Child:
        """Starts a saver that takes its order from this socket."""
        descriptors = {HANDED_OVER: connection.fileno(), STDERR: self._output.pipe_to(self.quiet_stream())}
        try:
            request = protocol.ForkSaver(targets=tuple(descriptors))
            child = None if self._preloaded.is_inside_import else await self._fork(request, descriptors)
            return child or await self._execute(python_command(saver.main), {}, descriptors)
        finally:
            os.close(descriptors[STDERR])

    def kill(self, child: Child) -> None:
        """Kills a process. From now on its fork server may be replaced without waiting for it."""
        child.signal(signal.SIGKILL)
        self._forks = [each for each in self._forks if each is not child]

    def quiet_stream(self) -> Stream:
        """Returns a stream for a fork server or a store. It shows our debug log, and each warning once."""
        return _OwnLines(self._output.console[STDERR], self._say_once)

    def close(self) -> None:
        """Kills the fork server, and with it all that it has forked."""
        if self._server:
            self._server.close()
        if self._server_process:
            self._server_process.signal(signal.SIGKILL)
        self._server = self._server_process = None
        self._is_inherited = False

    def _start_over(self) -> None:
        logger.info("the next workers need a new fork server")
        self.close()
        self._warm = self._config.warm

    def _is_outdated(self) -> bool:
        """Tells whether a preloaded library has since been upgraded or removed."""
        return any(modules.written_at(path) != then for path, then in self._preloaded.files.items())

    async def _choose_cpus(self) -> None:
        """Applies --numa-binding. Libraries size their thread pools at import, by the CPUs that they see."""
        cpus = await numa.cpus_of_workers(self._config, self._environment.own, self._output.say)
        if self._cpus:
            self._start_over()  # An earlier job's fork server has seen other CPUs.
        self._cpus, self._has_chosen_cpus = cpus, True
        if not self._warm or not cpus or self._common_cpus():
            return
        variables = self._environment.job_wide
        causes = [f"{name} is set" for name in _PINNING if variables.get(name)]
        if not variables.get("OMP_NUM_THREADS"):
            causes.append("OMP_NUM_THREADS is not set")
        if causes:
            self.close()
            self._warm = False
            self._output.say(f"no warm start, as --numa-binding gives workers different CPUs and {causes[0]}")

    def _common_cpus(self) -> tuple[int, ...]:
        """Returns the CPUs of all workers, if all are bound to the same."""
        choices = {tuple(self._cpus.get(local_rank, ())) for local_rank in range(self._config.workers)}
        return choices.pop() if len(choices) == 1 else ()

    def _changes(self) -> dict[str, str | None]:
        """Returns the job's variables that differ from the fork server's, with None for one that is gone."""
        then, now = self._server_variables, self._environment.job_wide
        return {name: now.get(name) for name, _ in then.items() ^ now.items()}

    async def _discard_server(self) -> None:
        """Undoes what the fork server's imports did, as far as their exit handlers and a sweep can."""
        if self._server_process:
            await asyncio.wait([self._server_process.exit_code], timeout=EXIT_HANDLERS_DEADLINE)
        self.close()
        await self._reaper.sweep([])

    async def _execute(
        self,
        argv: list[str],
        variables: Mapping[str, str],
        descriptors: Mapping[int, int],
        cpus: tuple[int, ...] = (),
        *,
        is_worker: bool = False,
    ) -> Child:
        """Has the reaper run a program, with these variables added to the job's."""
        variables, folder = {**self._environment.job_wide, **variables}, self._config.command.folder
        if self._config.keeps_warm:  # Such a reaper has no folder and no streams to pass on.
            folder, descriptors = os.path.abspath(folder or os.curdir), {**self._own_streams(), **descriptors}
        targets = tuple(descriptors)
        request = protocol.Execute(argv, variables, folder, targets=targets, cpus=cpus, is_worker=is_worker)
        return await self._reaper.spawn(request, descriptors.values())

    async def _fork(self, request: protocol.ForkRequest, descriptors: Mapping[int, int]) -> Child | None:
        """Returns a fork, or None without a fork server. If it has just died, the next `load` starts one."""
        with log.suppress(ParentGone):
            if self._server:
                child = await self._server.spawn(request, descriptors.values())
                self._forks = [*(each for each in self._forks if not each.exit_code.done()), child]
                return child
        return None

    async def _start_server(self) -> protocol.Reply | Child:
        """Starts a fork server, and returns its reply to `Preload`."""
        command, request = self._config.command, self._preload_request()
        path = boot_path(request.variables.get("PYTHONPATH"))
        variables = {"PYTHONPATH": path, FORK_SERVER_VARIABLE: "1"}
        ours, theirs = socket.socketpair()
        self._server, self._server_variables = ParentConnection("fork server", ours), request.variables
        with theirs, self._servers_streams() as streams:
            argv = pydevd.followed([*command.argv_prefix(), *command.arguments])
            descriptors = {**streams, HANDED_OVER: theirs.fileno()}
            self._server_process = await self._execute(argv, variables, descriptors, self._common_cpus())
        return await self._server.ask(request, deadline=None)

    async def _reuse(self, server: ParentConnection) -> None:
        """Turns an earlier job's fork server to this one, or ends it if a new one would be different."""
        request = self._preload_request()
        reply: protocol.Reply | Child = protocol.Outdated("the kept one has ended, or does not answer")
        with log.suppress(ParentGone), contextlib.ExitStack() as handed_over:
            streams = handed_over.enter_context(self._servers_streams()) if request.is_kept else {}
            reply = await server.ask(request, streams.values(), REUSE_DEADLINE)
        self._is_inherited = False
        if isinstance(reply, protocol.Preloaded):
            logger.info("the fork server is reused")
            self._preloaded, self._server_process = reply, self._reaper.adopt(reply.pid)
            self._server_variables = request.variables
            for warning in reply.warnings if request.is_kept else ():  # A daemon's caller has seen them.
                self._output.say(warning)
        elif isinstance(reply, protocol.Outdated):
            if request.is_kept:
                self._output.say(f"starting a new fork server, as {reply.reason}")
            self._start_over()

    @contextlib.contextmanager
    def _servers_streams(self) -> Iterator[dict[int, int]]:
        """Yields the fork server's streams. Python and libraries note their kind, so that is the workers'."""
        streams = self._own_streams()
        with contextlib.ExitStack() as handed_over:
            for which in (STDOUT, STDERR):
                if not self._is_terminal(which):
                    streams[which] = self._output.pipe_to(self.quiet_stream())
                    handed_over.callback(os.close, streams[which])
            yield streams

    def _own_streams(self) -> dict[int, int]:
        """Returns our standard streams, unless the reaper and the fork server have them as their own."""
        return {each: each for each in (STDIN, STDOUT, STDERR)} if self._config.keeps_warm else {}

    def _is_terminal(self, which: int) -> bool:
        return any(uses_terminal(self._config, rank, which) for rank in range(self._config.workers))

    def _preload_request(self) -> protocol.Preload:
        config, command = self._config, self._config.command
        policy = config.rendezvous.policy
        may_restart = policy.max_restarts > 0 or policy.min_nodes < policy.max_nodes
        circumstances = {"--numa-binding": str(sorted(self._cpus.items()))}
        if config.keeps_warm:
            circumstances |= {
                "the kind of standard input": inheritance.kind_of_input(),
                "the kind of standard output": str(self._is_terminal(STDOUT)),
                "the kind of standard error": str(self._is_terminal(STDERR)),
            }
        return protocol.Preload(
            script=None if command.kind is CommandKind.MODULE else command.target,
            module=command.target if command.kind is CommandKind.MODULE else None,
            through_runpy=command.kind is CommandKind.RUN_PATH,
            import_path=command.import_path,
            extra_modules=config.spec.preload,
            per_worker_variables=self._environment.per_worker,
            processes_per_restart=config.workers + int(config.spec.needs_store) if may_restart else 0,
            arguments=command.arguments,
            variables=dict(self._environment.job_wide),
            circumstances=circumstances,
            is_kept=config.keeps_warm,
        )
