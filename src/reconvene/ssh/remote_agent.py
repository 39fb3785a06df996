"""The driver's side of one outpost: an ssh client, or for this machine the outpost itself."""

import asyncio
import dataclasses
import os
import re
import secrets
import shlex
import signal
import socket
import subprocess
from collections.abc import Callable, Sequence

from reconvene import log
from reconvene.console import STDERR, STDOUT
from reconvene.errors import NEVER_FORMED, NODE_LOST
from reconvene.ipc.commands import python_calling
from reconvene.ssh import hosts, merged_output
from reconvene.ssh.protocol import HEARTBEAT, Progress, RemoteSpec, encode

SSH_FAILED = 255
# These describe this machine or this login, and each host has its own.
_NOT_FOR_OTHER_HOSTS = re.compile(
    r".*(CUDA|HIP|ROCR)_VISIBLE_DEVICES|BASH_FUNC_.*|OLDPWD|SSH_.*|HOSTNAME|DISPLAY|XDG_RUNTIME_DIR"
    r"|XDG_SESSION_.*|DBUS_SESSION_BUS_ADDRESS|KRB5CCNAME|HOME|USER|LOGNAME|HOROVOD_SECRET_KEY"
)
# For an order to pass through ssh before its connection is closed.
TIME_TO_HEAR = 1.0


class RemoteAgent:
    def __init__(
        self, mission: RemoteSpec, shown: merged_output.MergedOutput, changed: Callable[[], None]
    ) -> None:
        self.host, self.slots, self.first_local_rank = mission.host, mission.slots, mission.first_local_rank
        self.progress = Progress.DIALLING
        self.is_retiring = False
        self.is_leaving = False
        """It has agreed to retire."""
        self.status: int | None = None
        self.ended_with_the_job = False
        self.complaint = ""
        """Why it is gone, if its agent could not say."""
        self.withheld = ""
        """The last that it said while retiring, which matters only if the job ends with it."""
        self._is_local = hosts.is_this_machine(mission.host)
        self._mission = self._addressed(mission)
        self._console = shown
        self._changed = changed
        self._process: asyncio.subprocess.Process | None = None
        self._reported: int | None = None
        self._held: list[bytes] = [encode(dataclasses.asdict(self._mission))]

    def signal(self, signum: int) -> None:
        self._send(encode({"signal": signum}))

    def retire(self) -> None:
        """What we know of it is a moment old, so it stays if it has got further since."""
        self.is_retiring = True
        self._send(encode({"retire": max(self.progress, Progress.STARTED)}))

    def hurry(self) -> None:
        """Ends the agent without a last save, which it would make if it only found its input closed."""
        self._send(encode({"kill": True}))
        asyncio.get_running_loop().call_later(TIME_TO_HEAR, self.kill)

    def kill(self) -> None:
        """The outpost then finds its input closed."""
        if self._process and self._process.returncode is None:
            with log.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def run(self, ssh: Sequence[str], start_timeout: float, mailbox: str | None) -> None:
        loop, output = asyncio.get_running_loop(), self._console.output

        def hear(news: merged_output.News) -> None:
            """In the output's thread, so in order with the workers' lines."""
            if "say" in news:
                if self.is_leaving:  # The rest of the job tells of that.
                    self.withheld = news["say"]
                else:
                    self._console.say_once(news["say"], self)
            elif "leaves" in news:
                self.is_leaving = True
                output.say(f"{self.host} is listed with fewer slots or none, so workers leave there")
            elif "file" in news and mailbox:
                merged_output.deliver(news, mailbox, output)
            else:
                loop.call_soon_threadsafe(self._note, news)

        taps = merged_output.taps(self._console, self._mission.mark, hear)
        pipes = {which: output.pipe_to(tap.stream) for which, tap in taps.items()}
        try:
            code = await self._attend(ssh, pipes, start_timeout)
        finally:
            self.kill()
        await output.flushed(*(tap.stream for tap in taps.values()))
        output.retire([tap.stream for tap in taps.values()], [])
        if self._reported is None and not self.complaint:
            self.complaint = self._explain(code, taps[STDERR].last_line.decode(errors="replace"))
        lost = NEVER_FORMED if self.progress is Progress.DIALLING else NODE_LOST
        self.status = lost if self._reported is None else self._reported
        self._changed()

    async def _attend(self, ssh: Sequence[str], pipes: dict[int, int], start_timeout: float) -> int:
        outpost = python_calling("reconvene.cli.remote_entry", "main()")
        argv = outpost if self._is_local else [*ssh, "--", self.host, f"exec {shlex.join(outpost)}"]
        try:
            self._process = process = await asyncio.create_subprocess_exec(
                *argv,
                stdin=subprocess.PIPE,
                stdout=pipes[STDOUT],
                stderr=pipes[STDERR],
                start_new_session=True,
            )
        except OSError as error:
            self.complaint = f"cannot reach {self.host}: cannot run {argv[0]} ({error.strerror})"
            return SSH_FAILED
        finally:
            for pipe in pipes.values():
                os.close(pipe)
        self._send(b"".join(self._held))
        give_up = asyncio.get_running_loop().call_later(start_timeout, self._check_start, start_timeout)
        exited = asyncio.ensure_future(process.wait())
        while not (await asyncio.wait([exited], timeout=HEARTBEAT))[0]:  # For as long as the job lasts.
            self._send(encode({}))
        give_up.cancel()
        return exited.result()

    def _addressed(self, mission: RemoteSpec) -> RemoteSpec:
        variables = {
            name: value
            for name, value in mission.variables.items()
            if self._is_local or not _NOT_FOR_OTHER_HOSTS.fullmatch(name)
        }
        return dataclasses.replace(
            mission,
            variables=variables,
            # Its own name means this machine, without confining the job to loopback.
            driver=mission.driver or (socket.gethostname() if self._is_local else ""),
            drivers_name=socket.gethostname(),
            mark=secrets.token_hex(8),
        )

    def _send(self, line: bytes) -> None:
        if self._process is None:
            self._held.append(line)
        elif self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(line)

    def _note(self, news: merged_output.News) -> None:
        if "progress" in news:
            self.progress = Progress(news["progress"])
        elif "stays" in news:
            self.is_retiring = False
        elif "ended" in news:
            self._reported, self.ended_with_the_job = news["ended"], news["with_the_job"]
        self._changed()

    def _check_start(self, timeout: float) -> None:
        if self.progress is Progress.DIALLING:
            self.complaint = f"cannot reach {self.host}: no answer within {timeout:g} s; see --start-timeout"
            self.kill()

    def _explain(self, code: int, last_line: str) -> str:
        if self.progress > Progress.DIALLING:
            return f"lost {self.host}: its agent or its ssh connection has ended"
        if code == SSH_FAILED:
            return f"cannot reach {self.host}: {last_line or 'ssh failed'}"
        python = python_calling("", "")[0]
        return f"cannot start an agent on {self.host}, which needs reconvene under {python}: {last_line}"
