"""Starts workers and stores: forked from the fork server where that is safe, else executed."""

import asyncio
import contextlib
import os
import re
import signal
import socket
from collections.abc import Mapping

from reconvene import forkserver, log
from reconvene._compat.linux import IS_LINUX
from reconvene.agent import numa
from reconvene.agent.children import Child, ParentGone, ParentLink, Reaper
from reconvene.agent.environment import Environment
from reconvene.agent.logs import uses_terminal
from reconvene.agent.output import Output
from reconvene.agent.streams import Stream
from reconvene.config.node import NodeConfig
from reconvene.console import STDERR, STDOUT
from reconvene.forkserver import store
from reconvene.forkserver.parent import HANDED_OVER
from reconvene.ipc import untyped
from reconvene.ipc.commands import python_command
from reconvene.spec import CommandKind

_BOOT = os.path.join(forkserver.__path__[0], "boot")
EXIT_HANDLERS_DEADLINE = 10.0
JOBS_BEFORE_SETTLING_IN = 4
# Variables that Python, the loader or libraries read as they start, where we cannot see it.
_READ_UNSEEN = re.compile(
    r"PYTHON|LD_|GLIBC_|MALLOC_|LC_|LANG$|TZ$|G?OMP_|KMP_|MKL|OPENBLAS_|DNNL_|ONEDNN_|ATEN_|C10_|GLOG_"
    r"|TORCH_|PYTORCH_|TQDM_|DASK_|UCXX?_|RAPIDS_|LOGLEVEL$"
)
# These differ for each job. A library that reads one at import asks only whether it is set.
_LABELS = {"TORCHELASTIC_RUN_ID", "PYTEST_CURRENT_TEST"}
# With one of these, OpenMP pins its threads among the CPUs that the process had when it was loaded.
_PINNING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def _identity(config: NodeConfig) -> object:
    return config.command.start(), config.command.arguments, config.spec.preload


def _can_be_warm(config: NodeConfig) -> bool:
    return config.warm and config.command.kind is not CommandKind.PROGRAM and IS_LINUX


class Spawner:
    def __init__(self, config: NodeConfig, environment: Environment, reaper: Reaper, output: Output) -> None:
        self._config = config
        self._environment = environment
        self._reaper = reaper
        self._output = output
        self._warm = _can_be_warm(config)
        self._safe_steps: int | None = None
        self._fork_server: ParentLink | None = None
        self._process: Child | None = None
        self._holds_torch = False
        self._may_use_torch = True
        self._jobs = 0
        """That this fork server has served."""
        self._hatched_with: dict[str, str] = {}
        self._read_at_import: set[str] = set()
        self._cpus: dict[int, list[int]] = {}
        """By local rank, for the workers that --numa-binding binds."""
        self._has_chosen_cpus = False

    @property
    def own_pids(self) -> list[int]:
        return [self._process.pid] if self._process else []

    def turn_to(self, config: NodeConfig, environment: Environment) -> None:
        """Another job. It keeps the fork server if a new one would be no different."""
        former, self._config, self._environment = self._config, config, environment
        self._jobs += 1
        self._has_chosen_cpus = False
        changed = self._changes().keys() - _LABELS
        is_other = _identity(config) != _identity(former)
        if is_other or changed & self._read_at_import or any(map(_READ_UNSEEN.match, changed)):
            self._start_over()

    async def load(self) -> None:
        """Have an fork server ready, with as many imports as are safe. Imports take as long as they take."""
        if not self._has_chosen_cpus:
            await self._choose_cpus()
        if self._jobs == JOBS_BEFORE_SETTLING_IN and self._fork_server:
            self._jobs += 1
            with log.suppress(ParentGone):
                await self._fork_server.ask({"settle_in": True})
        while self._warm and (self._fork_server is None or self._fork_server.gone):
            try:
                answer = await self._hatch()
            except ParentGone:
                if self._reaper.gone:
                    raise
                answer = {"tainted": "an import that ended the process", "safe_steps": None}
            if "tainted" in answer:
                self._output.say(f"warm start stops before {answer['tainted']}")
                self._safe_steps = answer["safe_steps"]
                self._warm = bool(self._safe_steps)
                await self._discard()
            else:
                self._holds_torch, self._read_at_import = answer["holds_torch"], set(answer["read"])
                self._may_use_torch = answer["may_use_torch"]
                if answer["remark"]:
                    self._output.say(f"warm start stops before {answer['remark']}")

    async def start_worker(
        self, local_rank: int, variables: Mapping[str, str], streams: Mapping[int, int]
    ) -> Child:
        command = self._config.command
        arguments = command.arguments_of(local_rank)
        changes = {**self._changes(), **variables}
        request = {"local_rank": local_rank, "environment": changes, "literal": command.is_literal}
        cpus = self._cpus.get(local_rank)
        if child := await self._fork({**request, "cpus": cpus}, streams, signals_blocked=False):
            return child
        environment = {**self._environment.job_wide, **variables}
        return await self._execute(
            command.start() + arguments, environment, streams, signals_blocked=False, cpus=cpus
        )

    async def start_store(self, listener: socket.socket, stderr: int) -> Child:
        descriptors = {HANDED_OVER: listener.fileno(), STDERR: stderr}
        if self._holds_torch and (child := await self._fork({}, descriptors, signals_blocked=True)):
            return child
        on_demand = self._fork_server is not None and not self._may_use_torch
        argv = python_command(store.main, on_demand)
        return await self._execute(argv, self._environment.job_wide, descriptors, signals_blocked=True)

    def close(self) -> None:
        fork_server, process = self._fork_server, self._process
        self._fork_server = self._process = None
        if fork_server:
            fork_server.close()
        if process:
            process.signal(signal.SIGKILL)

    def _start_over(self) -> None:
        self.close()
        self._warm, self._safe_steps = _can_be_warm(self._config), None

    async def _choose_cpus(self) -> None:
        """Applies --numa-binding. Libraries size their thread pools at import, by the CPUs that they see."""
        cpus = await numa.cpus_of_workers(self._config, self._environment.own, self._output.say)
        if cpus or self._cpus:
            self._start_over()  # An earlier job's fork server has seen other CPUs.
        self._cpus, self._has_chosen_cpus = cpus, True
        if not self._warm or not cpus or self._common_cpus():
            return
        variables = self._environment.job_wide
        causes = [f"{name} is set" for name in _PINNING if variables.get(name)]
        causes += ["OMP_NUM_THREADS is not set"] * (not variables.get("OMP_NUM_THREADS"))
        if causes:
            self._warm = False
            self._output.say(f"no warm start, as --numa-binding gives workers different CPUs and {causes[0]}")

    def _common_cpus(self) -> list[int] | None:
        """Returns the CPUs of all workers, if all are bound to the same."""
        first, *others = map(self._cpus.get, range(self._config.workers))
        return first if all(each == first for each in others) else None

    def _changes(self) -> dict[str, str | None]:
        """Of the job's variables since the fork server was started. None for one that is gone."""
        then, now = self._hatched_with, self._environment.job_wide
        return {name: now.get(name) for name, _ in then.items() ^ now.items()}

    async def _discard(self) -> None:
        """Undo what its imports did, as far as their exit handlers and a sweep can."""
        if self._process:
            await asyncio.wait([self._process.exit_code], timeout=EXIT_HANDLERS_DEADLINE)
        self.close()
        await self._reaper.sweep([])

    async def _execute(
        self,
        argv: list[str],
        variables: Mapping[str, str],
        descriptors: Mapping[int, int],
        *,
        signals_blocked: bool,
        cpus: list[int] | None = None,
    ) -> Child:
        folder = self._config.command.folder
        return await self._reaper.execute(
            argv, variables, descriptors, signals_blocked=signals_blocked, folder=folder, cpus=cpus
        )

    async def _fork(
        self, request: untyped.Message, descriptors: Mapping[int, int], *, signals_blocked: bool
    ) -> Child | None:
        """None without an fork server, also if it has just died: the next generation gets a new one."""
        with log.suppress(ParentGone):
            if self._fork_server:
                return await self._fork_server.fork(request, descriptors, signals_blocked=signals_blocked)
        return None

    async def _hatch(self) -> untyped.Message:
        config, command, self._jobs = self._config, self._config.command, 0
        environment, self._hatched_with = dict(self._environment.job_wide), dict(self._environment.job_wide)
        if "PYTHONPATH" in environment:
            environment["RECONVENE_USERS_PYTHONPATH"] = environment["PYTHONPATH"]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [_BOOT, environment.get("PYTHONPATH")]))
        ours, theirs = socket.socketpair()
        self._fork_server = ParentLink("fork_server", ours)
        with contextlib.ExitStack() as handed_over:
            descriptors = {HANDED_OVER: handed_over.enter_context(theirs).fileno()}
            for which in (STDOUT, STDERR):
                # Python and libraries note what kind of stream they have, so it must be the workers' kind.
                if not any(uses_terminal(config, rank, which) for rank in range(config.workers)):
                    descriptors[which] = self._output.pipe_to(Stream())
                    handed_over.callback(os.close, descriptors[which])
            argv = [*command.start(), *command.arguments]
            self._process = await self._execute(
                argv, environment, descriptors, signals_blocked=True, cpus=self._common_cpus()
            )
        policy = config.rendezvous.policy
        may_restart = policy.max_restarts > 0 or policy.min_nodes < policy.max_nodes
        brief = {
            "forks_of_a_restart": (config.workers + config.spec.needs_store) * may_restart,
            "script": None if command.kind is CommandKind.MODULE else command.target,
            "module": command.target if command.kind is CommandKind.MODULE else None,
            "through_runpy": command.kind is CommandKind.RUN_PATH,
            "preload": config.spec.preload,
            "import_path": command.import_path,
            "limit": self._safe_steps,
            "per_worker": self._environment.per_worker,
        }
        return await self._fork_server.ask(brief, deadline=None)
