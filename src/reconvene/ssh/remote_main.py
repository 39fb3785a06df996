"""The agent of one host, tied to its driver: when that is gone, it saves what it can and ends."""

import asyncio
import base64
import concurrent.futures
import contextlib
import json
import os
import select
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from reconvene import log
from reconvene.agent import foreground
from reconvene.agent.agent import Agent
from reconvene.agent.environment import NCCL_INTERFACE, names_nccl_interface
from reconvene.agent.output import Output
from reconvene.agent.worker import Worker
from reconvene.config.node import NodeConfig
from reconvene.constants import HEARTBEAT
from reconvene.errors import LAUNCHER_FAILED, USAGE, LauncherError, UsageError
from reconvene.ipc.commands import MAILBOX_VARIABLE
from reconvene.net.addresses import is_loopback
from reconvene.ssh.protocol import SILENCE, Progress, RemoteSpec

PIECE = 1024 * 1024


class RelayedOutput(Output):
    """The driver says each thing once, where every agent would say it."""

    def __init__(self, mark: str) -> None:
        super().__init__()
        self._mark = mark
        self._progress = Progress.DIALLING

    def tell(self, **news: Any) -> None:
        self._later(lambda: self._write_line(self._mark + json.dumps(news)))

    def tell_progress(self, now: Progress) -> None:
        if now != self._progress:
            self._progress = now
            self.tell(progress=now)

    def _write(self, text: str) -> None:
        self._write_line(self._mark + json.dumps({"say": text}))


def serve(configure: Callable[[RemoteSpec], NodeConfig]) -> int:
    orders = _messages(os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    if (first := next(orders, None)) is None:
        return LAUNCHER_FAILED
    mission = RemoteSpec(**first)
    output = RelayedOutput(mission.mark)
    output.tell_progress(Progress.STARTED)
    agents: list[Agent] = []

    def on_start(agent: Agent) -> None:
        agents.append(agent)
        given = [orders, asyncio.get_running_loop(), agent, output]
        threading.Thread(target=_obey, args=given, name="reconvene-lifeline", daemon=True).start()
        _report_progress(agent, output)

    try:
        _move_in(mission)
        with _mailbox(mission, output):
            status = foreground.run(configure(mission), foreground.Hooks(on_start), output)
    except (UsageError, LauncherError, OSError) as error:
        output.say(f"{mission.host}: {str(error).removeprefix('--no-python: ')}")
        status = USAGE if isinstance(error, UsageError) else LAUNCHER_FAILED
    job_state = agents[0].session.job_state if agents else None
    output.tell(ended=status, with_the_job=bool(job_state and job_state.outcome))
    asyncio.run(output.flushed())  # For as long as the driver takes to read. It ends us if need be.
    return status


def address_of_driver(mission: RemoteSpec) -> str:
    """Where the ssh connection came from, unless that was a tunnel's end."""
    seen = os.environ.get("SSH_CONNECTION", "").partition(" ")[0]
    return mission.driver or (mission.drivers_name if not seen or is_loopback(seen) else seen)


def _move_in(mission: RemoteSpec) -> None:
    os.environ.update(mission.variables)
    try:
        os.chdir(mission.folder)
    except OSError as error:
        raise UsageError(
            f"cannot enter {mission.folder}: {error.strerror}; every host needs that folder"
        ) from None
    if mission.horovod:
        os.environ["HOROVOD_HOSTNAME"] = mission.host
    if mission.interfaces:
        if not (present := [name for name in mission.interfaces if name in psutil.net_if_addrs()]):
            raise UsageError(f"it has no interface {' or '.join(mission.interfaces)}")
        os.environ.update(dict.fromkeys(["HOROVOD_GLOO_IFACE", "GLOO_SOCKET_IFNAME"], present[0]))
        if not names_nccl_interface(os.environ):
            os.environ[NCCL_INTERFACE] = ",".join(mission.interfaces)


def _messages(lifeline: int) -> Iterator[dict[str, Any]]:
    """Yields the driver's messages, until it has gone or is silent."""
    pieces: list[bytes] = []
    with log.suppress(OSError):
        while select.select([lifeline], [], [], SILENCE)[0] and (data := os.read(lifeline, PIECE)):
            pieces.append(data)
            if b"\n" in data:
                *lines, unfinished = b"".join(pieces).split(b"\n")
                pieces = [unfinished]
                yield from map(json.loads, lines)


def _obey(
    orders: Iterator[dict[str, Any]], loop: asyncio.AbstractEventLoop, agent: Agent, output: RelayedOutput
) -> None:
    for order in orders:
        if "signal" in order:
            os.kill(os.getpid(), order["signal"])
        elif "kill" in order:
            os.kill(os.getpid(), signal.SIGKILL)
        elif "retire" in order:
            with log.suppress(RuntimeError):  # The agent has ended, and its loop with it.
                loop.call_soon_threadsafe(_retire, agent, output, Progress(order["retire"]))
    last_saves = agent.worker_group.last_saves
    if holders := last_saves.savers({*agent.worker_group.workers.values(), *last_saves.underway}):
        # The saves have their own deadlines, and a loop that ends cancels them.
        with log.suppress(RuntimeError, concurrent.futures.CancelledError):
            asyncio.run_coroutine_threadsafe(_save_and_die(agent, holders), loop).result()
    os.kill(os.getpid(), signal.SIGKILL)  # The reaper kills the rest.


async def _save_and_die(agent: Agent, holders: list[Worker]) -> None:
    async with agent.worker_group.last_saves.order(holders, ends_job=False):
        os.kill(os.getpid(), signal.SIGKILL)


def _retire(agent: Agent, output: RelayedOutput, spared_at: Progress) -> None:
    output.tell_progress(now := _progress(agent))
    if now > spared_at:
        output.tell(stays=True)
    else:
        output.tell(leaves=True)
        agent.shutdown.withdraw()


def _progress(agent: Agent) -> Progress:
    if agent.worker_group.last_saves.underway:
        return Progress.SAVING
    if agent.worker_group.summary.holds_state:
        return Progress.HOLDS_STATE
    return Progress.JOINED if agent.session.job_state else Progress.STARTED


def _report_progress(agent: Agent, output: RelayedOutput) -> None:
    output.tell_progress(_progress(agent))
    asyncio.get_running_loop().call_later(HEARTBEAT, _report_progress, agent, output)


@contextlib.contextmanager
def _mailbox(mission: RemoteSpec, output: RelayedOutput) -> Iterator[None]:
    if mission.mailbox is None:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="reconvene_") as folder:
        os.environ[MAILBOX_VARIABLE] = folder
        for name, content in mission.mailbox.items():
            Path(folder, name).write_bytes(base64.b64decode(content))
        yield
        for path in Path(folder).iterdir():
            if path.name not in mission.mailbox:
                with path.open("rb") as file:
                    _send_back(path.name, file, output)


def _send_back(name: str, file: BinaryIO, output: RelayedOutput) -> None:
    while piece := file.read(PIECE):
        output.tell(file=name, at=file.tell() - len(piece), piece=base64.b64encode(piece).decode())
