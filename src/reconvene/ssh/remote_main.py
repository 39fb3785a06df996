"""The process of an agent that a driver starts. When the driver is gone, it saves what it can and ends."""

import asyncio
import concurrent.futures
import contextlib
import os
import select
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

from reconvene import log
from reconvene.agent import foreground
from reconvene.agent.agent import Agent
from reconvene.agent.environment import NCCL_INTERFACE, names_nccl_interface
from reconvene.agent.output import Output
from reconvene.config.command import UnusableProgram
from reconvene.config.node import NodeConfig, resolve
from reconvene.constants import HEARTBEAT
from reconvene.errors import COMMAND_ERRORS, LAUNCHER_FAILED, UsageError, error_status
from reconvene.ipc import framing
from reconvene.ipc.commands import TRANSFER_VARIABLE
from reconvene.ipc.folder_list import TemporaryFolder
from reconvene.net.addresses import Endpoint, is_loopback
from reconvene.reasons import Code, Reason
from reconvene.spec import TOKEN_VARIABLE
from reconvene.ssh import protocol as p
from reconvene.ssh.protocol import Progress

PIECE = 1024 * 1024


class RelayedOutput(Output):
    """An agent's output, whose own lines go to the driver as messages, so that it can show each once."""

    def __init__(self, marker: str) -> None:
        super().__init__()
        self._marker = marker
        self._progress = Progress.CONNECTING

    def say(self, text: str, *, on_every_node: str | None = None) -> None:
        """Sends one of the agent's own lines to the driver."""
        self.send(p.RemoteLine(text, on_every_node or text))

    def say_reason(self, reason: Reason) -> None:
        """Sends a reason without this node's rank, which would mean nothing on the driver's console."""
        self.say(str(reason.without(Code.THIS_IS_NODE)))

    def send(self, message: p.FromRemote) -> None:
        """Sends a message to the driver, in order with the workers' lines."""
        self._later(lambda: self._write_line(self._marker + framing.encode(message).decode()))

    def send_progress(self, progress: Progress) -> None:
        """Sends the agent's progress, if it has changed."""
        if progress != self._progress:
            self._progress = progress
            self.send(p.RemoteProgress(progress))


def main() -> None:
    """Runs the job that the driver sends to standard input, and exits with its status."""
    from_driver = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    if (first := _read_frame(from_driver)) is None:
        sys.exit(LAUNCHER_FAILED)
    spec = framing.decode(first, p.RemoteSpec)
    output = RelayedOutput(spec.marker)
    output.send_progress(Progress.STARTED)
    agents: list[Agent] = []

    def on_start(agent: Agent) -> None:
        agents.append(agent)
        if spec.files is not None:
            agent.folders.add(TemporaryFolder(os.environ[TRANSFER_VARIABLE]))
        arguments = [from_driver, asyncio.get_running_loop(), agent, output]
        threading.Thread(target=_follow_driver, args=arguments, name="reconvene-driver", daemon=True).start()
        _report_progress(agent, output)

    try:
        _adopt_environment(spec)
        with _transfer_folder(spec.files, output):
            status = foreground.run(_node_config(spec), foreground.Hooks(on_start), output)
    except COMMAND_ERRORS as error:
        # `horovodrun` has no --no-python.
        output.say(f"{spec.host}: {error.problem if isinstance(error, UnusableProgram) else error}")
        status = error_status(error)
    job_state = agents[0].session.job_state if agents else None
    output.send(p.RemoteEnded(status, with_the_job=bool(job_state and job_state.outcome)))
    asyncio.run(output.flushed())  # For as long as the driver takes to read. It ends us if need be.
    sys.exit(status)


def _adopt_environment(spec: p.RemoteSpec) -> None:
    """Takes over the driver's variables and working folder, and chooses the workers' interface."""
    os.environ.update(spec.variables)
    log.configure()
    try:
        os.chdir(spec.folder)
    except OSError as error:
        raise UsageError(
            f"cannot enter {spec.folder}: {error.strerror}; every host needs that directory"
        ) from None
    if spec.job.horovod_host:
        os.environ["HOROVOD_HOSTNAME"] = spec.job.horovod_host
    if spec.interfaces:
        if not (present := [name for name in spec.interfaces if name in psutil.net_if_addrs()]):
            raise UsageError(f"it has no interface {' or '.join(spec.interfaces)}")
        os.environ["HOROVOD_GLOO_IFACE"] = os.environ["GLOO_SOCKET_IFNAME"] = present[0]
        if not names_nccl_interface(os.environ):
            os.environ[NCCL_INTERFACE] = ",".join(spec.interfaces)


def _node_config(spec: p.RemoteSpec) -> NodeConfig:
    if spec.directory_port:
        endpoint = Endpoint(spec.driver_address or _address_of_driver(spec), spec.directory_port)
        spec = spec.with_job(rdzv_endpoint=str(endpoint), rdzv_conf={**spec.job.rdzv_conf, "is_host": "0"})
    return resolve(spec.job, {**os.environ, TOKEN_VARIABLE: spec.token})


def _address_of_driver(spec: p.RemoteSpec) -> str:
    """Returns where the ssh connection came from, or the driver's name if that was a tunnel's end."""
    client = os.environ.get("SSH_CONNECTION", "").partition(" ")[0]
    return client if client and not is_loopback(client) else spec.driver_name


def _read_frame(descriptor: int) -> bytes | None:
    """Returns the body of the driver's next frame, or None once the driver has gone or is silent."""

    def read(size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            is_ready = select.select([descriptor], [], [], p.DRIVER_TIMEOUT)[0]
            if not (is_ready and (piece := os.read(descriptor, min(size - len(data), PIECE)))):
                raise EOFError
            data += piece
        return bytes(data)

    with log.suppress(EOFError, OSError):
        return read(*framing.HEADER.unpack(read(framing.HEADER.size)))
    return None


def _follow_driver(
    descriptor: int, loop: asyncio.AbstractEventLoop, agent: Agent, output: RelayedOutput
) -> None:
    """Carries out the driver's messages. Once they end, it has the last commit saved, and dies."""
    while body := _read_frame(descriptor):
        message: p.ToRemote = framing.decode(body, p.ToRemote)
        match message:
            case p.SignalRemote(signum):
                os.kill(os.getpid(), signum)
            case p.RetireRemote(known_progress):
                with log.suppress(RuntimeError):  # The agent has ended, and its loop with it.
                    loop.call_soon_threadsafe(_retire, agent, output, known_progress)
    last_saves = agent.worker_group.last_saves
    if last_saves.settings or last_saves.underway:
        # The saves have their own deadlines, and a loop that ends cancels them.
        with log.suppress(RuntimeError, concurrent.futures.CancelledError):
            asyncio.run_coroutine_threadsafe(_save_and_die(agent), loop).result()
    os.kill(os.getpid(), signal.SIGKILL)  # The reaper kills the rest.


async def _save_and_die(agent: Agent) -> None:
    group = agent.worker_group
    await group.last_saves.wait()
    async with group.last_saves.order(list(group.workers.values())):
        os.kill(os.getpid(), signal.SIGKILL)


def _retire(agent: Agent, output: RelayedOutput, known_progress: Progress) -> None:
    progress = _progress(agent)
    leaves = progress <= known_progress
    output.send_progress(progress)
    output.send(p.RetireAnswer(leaves))
    if leaves:
        agent.shutdown.withdraw()


def _progress(agent: Agent) -> Progress:
    if agent.worker_group.last_saves.underway:
        return Progress.SAVING
    if agent.worker_group.summary.holds_state:
        return Progress.HOLDS_STATE
    return Progress.JOINED if agent.session.job_state else Progress.STARTED


def _report_progress(agent: Agent, output: RelayedOutput) -> None:
    output.send_progress(_progress(agent))
    asyncio.get_running_loop().call_later(HEARTBEAT, _report_progress, agent, output)


@contextlib.contextmanager
def _transfer_folder(files: dict[str, bytes] | None, output: RelayedOutput) -> Iterator[None]:
    """Gives the workers a folder with these files, and afterwards sends the driver those that they added."""
    if files is None:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="reconvene_") as folder:
        os.environ[TRANSFER_VARIABLE] = folder
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        yield
        for path in Path(folder).iterdir():
            if path.name not in files:
                with path.open("rb") as file:
                    while data := file.read(PIECE):
                        output.send(p.FilePiece(path.name, file.tell() - len(data), data))
