"""The driver's handle on one agent, whose process is an ssh client, or on this machine the agent itself."""

import asyncio
import dataclasses
import functools
import os
import re
import secrets
import shlex
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from reconvene import log
from reconvene.console import STDERR, STDOUT
from reconvene.errors import NEVER_FORMED, NODE_LOST
from reconvene.ipc import framing
from reconvene.ipc.commands import python_command
from reconvene.ssh import hosts, remote_main
from reconvene.ssh import protocol as p
from reconvene.ssh.merged_output import Demultiplexer, MergedOutput
from reconvene.ssh.protocol import Progress

logger = log.get_logger(__name__)

SSH_FAILED = 255
# These describe this machine or this login, and each host has its own.
_NOT_FOR_OTHER_HOSTS = re.compile(
    r".*(CUDA|HIP|ROCR)_VISIBLE_DEVICES|BASH_FUNC_.*|OLDPWD|SSH_.*|HOSTNAME|DISPLAY|XDG_RUNTIME_DIR"
    r"|XDG_SESSION_.*|DBUS_SESSION_BUS_ADDRESS|KRB5CCNAME|HOME|USER|LOGNAME|HOROVOD_SECRET_KEY"
)
# Seconds for a message to pass through ssh before its connection is closed.
DELIVERY_TIME = 1.0


class Placement(NamedTuple):
    """The slots of one host that one agent fills. With None for them, --nproc-per-node decides."""

    host: str
    slots: int | None
    first_local_rank: int


class RemoteAgent:
    """An agent that the driver has started, as far as its messages tell."""

    def __init__(
        self,
        common: p.RemoteSpec,
        placement: Placement,
        variables: dict[str, str],
        console: MergedOutput,
        transfer_folder: str | None,
        on_change: Callable[[], None],
    ) -> None:
        self.host, self.slots, self.first_local_rank = placement
        self.progress = Progress.CONNECTING
        self.is_retiring = False
        """Whether it has been asked to retire, and has not refused."""
        self.is_leaving = False
        """Whether it has agreed to retire."""
        self.status: int | None = None
        self.ended_with_the_job = False
        self.error = ""
        """Why it is gone, if it could not say so itself."""
        self.withheld: p.RemoteLine | None = None
        """The last that it said while leaving, which matters only if the job ends with it."""
        self._is_local = hosts.is_this_machine(self.host)
        self._spec = self._own_spec(common, variables)
        self._console = console
        self._transfer_folder = transfer_folder
        self._on_change = on_change
        self._process: asyncio.subprocess.Process | None = None
        self._reported_status: int | None = None
        self._unsent: list[p.RemoteSpec | p.ToRemote] = [self._spec]

    def signal(self, signum: int) -> None:
        """Sends a signal to the agent."""
        self._send(p.SignalRemote(signum))

    def retire(self) -> None:
        """Asks the agent to leave. What we know of it is a moment old, so it stays if it has got further."""
        logger.info("retiring the agent on %s at %s", self.host, self.progress.name)
        self.is_retiring = True
        self._send(p.RetireRemote(max(self.progress, Progress.STARTED)))

    def hurry(self) -> None:
        """Ends the agent without a last save, which it would make if it only found its input closed."""
        self.signal(signal.SIGKILL)
        asyncio.get_running_loop().call_later(DELIVERY_TIME, self.kill)

    def kill(self) -> None:
        """Kills our process. An agent on another host then finds its input closed."""
        if self._process and self._process.returncode is None:
            with log.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def run(self, ssh: Sequence[str], start_timeout: float) -> None:
        """Starts the agent, and sets `status` once it has ended and all its output is shown."""
        output = self._console.output
        on_message = functools.partial(self._on_message, asyncio.get_running_loop())
        stdout = Demultiplexer(self._console, STDOUT, self._spec.marker, on_message)
        stderr = Demultiplexer(self._console, STDERR, self._spec.marker, on_message)
        pipes = output.pipe_to(stdout.stream), output.pipe_to(stderr.stream)
        try:
            code = await self._run_process(ssh, *pipes, start_timeout)
        finally:
            self.kill()
        await output.flushed(stdout.stream, stderr.stream)
        output.retire([stdout.stream, stderr.stream], [])
        self.status = self._reported_status
        if self.status is None:
            self.error = self.error or self._explain(code, stderr.last_line.decode(errors="replace"))
            self.status = NEVER_FORMED if self.progress is Progress.CONNECTING else NODE_LOST
        self._on_change()

    async def _run_process(self, ssh: Sequence[str], stdout: int, stderr: int, start_timeout: float) -> int:
        argv = python_command(remote_main.main)
        if not self._is_local:
            argv = [*ssh, "--", self.host, f"exec {shlex.join(argv)}"]
        try:
            self._process = process = await asyncio.create_subprocess_exec(
                *argv, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr, start_new_session=True
            )
        except OSError as error:
            self.error = f"cannot reach {self.host}: cannot run {argv[0]} ({error.strerror})"
            return SSH_FAILED
        finally:
            os.close(stdout)
            os.close(stderr)
        for message in self._unsent:
            self._send(message)
        give_up = asyncio.get_running_loop().call_later(start_timeout, self._check_start, start_timeout)
        exited = asyncio.ensure_future(process.wait())
        while not (await asyncio.wait([exited], timeout=p.DRIVER_HEARTBEAT))[0]:  # As long as the job lasts.
            self._send(p.DriverAlive())
        give_up.cancel()
        return exited.result()

    def _own_spec(self, common: p.RemoteSpec, own_variables: dict[str, str]) -> p.RemoteSpec:
        spec = common.with_job(
            nproc_per_node=str(self.slots or common.job.nproc_per_node),
            first_local_rank=self.first_local_rank,
            horovod_host=None if common.job.horovod_host is None else self.host,
        )
        variables = {
            name: value
            for name, value in spec.variables.items()
            if self._is_local or not _NOT_FOR_OTHER_HOSTS.fullmatch(name)
        }
        return dataclasses.replace(
            spec,
            variables=variables | own_variables,
            # Its own name means this machine, without confining the job to loopback.
            driver_address=spec.driver_address or (socket.gethostname() if self._is_local else ""),
            driver_name=socket.gethostname(),
            host=self.host,
            marker=secrets.token_hex(8),
        )

    def _send(self, message: p.RemoteSpec | p.ToRemote) -> None:
        if self._process is None:
            self._unsent.append(message)
        elif self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(framing.frame(message))

    def _on_message(self, loop: asyncio.AbstractEventLoop, message: p.FromRemote) -> None:
        """Acts on a message. It runs in the output's thread, and so in order with the workers' lines."""
        match message:
            case p.RemoteLine() if self.is_leaving:  # The rest of the job tells of that.
                self.withheld = message
            case p.RemoteLine():
                self._console.say_once(message, self)
            case p.RetireAnswer(leaves=True):
                self.is_leaving = True
                self._console.output.say(
                    f"{self.host} is listed with fewer slots or none, so workers leave there"
                )
            case p.FilePiece() if self._transfer_folder:
                self._store(message, Path(self._transfer_folder, os.path.basename(message.name)))
            case _:
                loop.call_soon_threadsafe(self._update, message)

    def _update(self, message: p.FromRemote) -> None:
        logger.debug("from %s: %s", self.host, message)
        match message:
            case p.RemoteProgress(progress):
                self.progress = progress
            case p.RetireAnswer(leaves=False):
                self.is_retiring = False
            case p.RemoteEnded(status, with_the_job):
                self._reported_status, self.ended_with_the_job = status, with_the_job
        self._on_change()

    def _store(self, piece: p.FilePiece, path: Path) -> None:
        try:
            with path.open("r+b" if piece.offset else "wb") as file:
                file.seek(piece.offset)
                file.write(piece.data)
        except OSError as error:
            self._console.output.say(f"cannot write to {path}: {error.strerror}")

    def _check_start(self, timeout: float) -> None:
        if self.progress is Progress.CONNECTING:
            self.error = f"cannot reach {self.host}: no answer within {timeout:g} s; see --start-timeout"
            self.kill()

    def _explain(self, code: int, last_line: str) -> str:
        if self.progress > Progress.CONNECTING:
            return f"lost {self.host}: its agent or its ssh connection has ended"
        if code == SSH_FAILED:
            return f"cannot reach {self.host}: {last_line or 'ssh failed'}"
        return (
            f"cannot start an agent on {self.host}, which needs reconvene under {sys.executable}: {last_line}"
        )
