"""The memory and CPU of the busiest agent while workers run, on one node and on two."""

import contextlib
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import ENVIRONMENT, LAUNCHERS, WORKER
from benchmarks.rows import Row

WATCH = 20.0
MEGABYTE = 1e6
# Long enough for the watch for stalls to read the stacks several times.
WATCH_SILENT = 150.0
SILENT_WORKER = str(Path(__file__).with_name("footprint_worker.py"))


def measure(launcher: list[str], nodes: int) -> tuple[float, float, float]:
    """The agent's resident MB and percent of a core, and its reaper's resident MB."""
    with contextlib.ExitStack() as cleanup:
        reserved = cleanup.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        flags = [f"--nnodes={nodes}", "--nproc-per-node=2", f"--master-port={reserved.getsockname()[1]}"]
        agents = []
        for rank in range(nodes):
            command = [*launcher, *flags, f"--node-rank={rank}", WORKER, "--idle=600"]
            agent = psutil.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            cleanup.enter_context(agent)
            cleanup.callback(agent.terminate)
            agents.append(agent)
        for agent in agents:
            if not any(line.startswith(b"step ") for line in agent.stdout):
                sys.exit(f"{launcher[0]} failed")
        for agent in agents:
            agent.cpu_percent()
        time.sleep(WATCH)
        reapers = [child for child in agents[0].children(recursive=True) if child.name() == "reconvene-reap"]
        return (
            max(agent.memory_info().rss for agent in agents) / MEGABYTE,
            max(agent.cpu_percent() for agent in agents),
            sum(reaper.memory_info().rss for reaper in reapers) / MEGABYTE,
        )


def measure_silent() -> float:
    """The percent of a core that the agent and its stack readers take while only stacks show progress."""
    command = [*LAUNCHERS["reconvene"], "--nproc-per-node=2", SILENT_WORKER]
    with psutil.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as agent:
        try:
            if not agent.stdout.readline():
                sys.exit("reconvene failed")
            before = sum(agent.cpu_times()[:4])
            time.sleep(WATCH_SILENT)
            used = sum(agent.cpu_times()[:4]) - before
        finally:
            agent.terminate()
        if b"stalled" in agent.stderr.read():
            sys.exit("a healthy job was taken for stalled")
    return 100 * used / WATCH_SILENT


def rows() -> Iterator[Row]:
    for nodes, job in ((1, "one node"), (2, "two nodes")):
        their_memory, their_cpu, _ = measure(LAUNCHERS["torchrun"], nodes)
        memory, cpu, reaper = measure(LAUNCHERS["reconvene"], nodes)
        yield Row(f"The agent's memory, {job}", memory, " MB", "torchrun", their_memory, at_most=50)
        yield Row(f"Its idle CPU, {job}", cpu, "%", "torchrun", their_cpu, at_most=1)
    yield Row("Its CPU with py-spy's, for a silent script", measure_silent(), "%", at_most=1)
    yield Row("The reaper's memory", reaper, " MB")
