"""Agents without workers form a job over real sockets, and then lose a tenth of their number."""

import contextlib
import json
import math
import os
import select
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.rows import Row
from reconvene.membership.clock import default_heartbeat_timeout
from reconvene.membership.members import STANDBYS

SMALL, LARGE, LIMIT = 64, 1024, 4096
ROUNDS = {SMALL: 5, LARGE: 5, LIMIT: 3}
PHASES = ("form", "lose a tenth", "lose a tenth with the coordinator")
PATIENCE = 120.0
# An agent has about 15 sockets, a standby one more for each member, and a process may be limited to 20,000.
MAX_CROWD = 400
HEAD_START = 2.0
LINEAR = 2.0
TAKEOVER_TO_FORMING = 0.5


class Phase(NamedTuple):
    seconds: float
    messages: int


class Crowd:
    def __init__(self, cleanup: contextlib.ExitStack, *arguments: object) -> None:
        command = [sys.executable, "-m", "benchmarks.crowd", *map(str, arguments)]
        environment = {
            **os.environ,
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
            "TORCH_CPP_LOG_LEVEL": "ERROR",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self.process = cleanup.enter_context(subprocess.Popen(command, env=environment, **pipes))
        cleanup.callback(self.process.kill)

    def tell(self) -> None:
        self.process.stdin.write(b"\n")

    def line(self, deadline: float) -> bytes:
        readable = select.select([self.process.stdout], [], [], max(deadline - time.monotonic(), 0))[0]
        if not (line := readable and self.process.stdout.readline()):
            raise TimeoutError
        return line


def await_generation(crowds: list[Crowd], size: int, began: float) -> tuple[Phase, int]:
    """Waits for a generation of this size, and returns what it took, and its number."""
    ended, messages = began, 0
    for crowd in crowds:
        while (report := json.loads(crowd.line(began + PATIENCE)))["size"] != size:
            pass
        ended = max(ended, report["time"])
        messages += report["messages"]
    return Phase(ended - began, messages), report["generation"]


def measure(
    rendezvous: str, size: int, *, lose_coordinator: bool, watches: bool = False
) -> tuple[Phase, Phase]:
    """Forming and shrinking. If it `watches`, it waits after each for longer than the heartbeat timeout."""
    lost, watch = size // 10, 1.2 * default_heartbeat_timeout(size) if watches else 0
    rest = size - lost - STANDBYS - (not lose_coordinator)
    with contextlib.ExitStack() as cleanup:
        reserved = cleanup.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        job = (size - lost, size, reserved.getsockname()[1])
        first = Crowd(cleanup, rendezvous, 1, *job, "--serves")
        shares = max(2, math.ceil(rest / MAX_CROWD)) if size > LARGE else 2
        counts = (lost - lose_coordinator, *(len(range(share, rest, shares)) for share in range(shares)))
        doomed, *others = (Crowd(cleanup, rendezvous, count, *job) for count in counts)
        # Each standby has a connection from every agent, and would keep a whole crowd from running.
        others += (Crowd(cleanup, rendezvous, 1, *job, f"--succeeds={n + 1}") for n in range(STANDBYS))
        for crowd in (first, doomed, *others):
            crowd.line(time.monotonic() + PATIENCE)
        first.tell()
        time.sleep(HEAD_START)

        began = time.monotonic()
        for crowd in (doomed, *others):
            crowd.tell()
        formed, _ = await_generation([first, doomed, *others], size, began)
        watched_until = time.monotonic() + watch
        for crowd in (first, doomed, *others) if rendezvous == "reconvene" else ():
            if crowd.line(time.monotonic() + PATIENCE) != b"quiet\n":
                sys.exit(f"a false eviction among {size} agents")
        time.sleep(max(watched_until - time.monotonic(), 1))

        victims, survivors = ([first, doomed], others) if lose_coordinator else ([doomed], [first, *others])
        began = time.monotonic()
        for crowd in survivors:
            crowd.tell()
        for crowd in victims:
            crowd.process.kill()
        shrunk, generation = await_generation(survivors, size - lost, began)
        if rendezvous == "reconvene":
            more = select.select([crowd.process.stdout for crowd in survivors], [], [], watch)[0]
            if generation != 2 or more:
                sys.exit(f"a false eviction among {size} agents")
        return formed, shrunk


def of_torch(size: int) -> list[float]:
    try:
        return [phase.seconds for phase in measure("torch", size, lose_coordinator=False)]
    except TimeoutError:
        return [math.inf, math.inf]


def of_ours(size: int) -> list[list[Phase]]:
    """Each phase's rounds."""
    forming, shrinking, taking_over = phases = [[], [], []]
    for number in range(ROUNDS[size]):
        for losses, lose_coordinator in ((shrinking, False), (taking_over, True)):
            formed, shrunk = measure("reconvene", size, lose_coordinator=lose_coordinator, watches=not number)
            forming.append(formed)
            losses.append(shrunk)
    return phases


def growth(phases: dict[int, list[list[Phase]]], what: str, unit: str, cost: Callable[[Phase], float]) -> Row:
    """The row of the phase in which an agent's cost grows most."""

    def row(phase: int) -> Row:
        small, large = ([cost(each) / size for each in phases[size][phase]] for size in (SMALL, LIMIT))
        measure = f"{what} per agent as {LIMIT:,} {PHASES[phase]}, where it grows most"
        return Row(measure, large, unit, f"among {SMALL}", small, ratio_at_most=LINEAR)

    return max(map(row, range(len(PHASES))), key=lambda each: each.ratio)


def rows() -> Iterator[Row]:
    phases = {}
    for size in ROUNDS:
        phases[size] = of_ours(size)
        forming, shrinking, taking_over = ([each.seconds for each in phase] for phase in phases[size])
        peers = [("torch", seconds) for seconds in of_torch(size)] if size == SMALL else [(), ()]
        yield Row(f"{size:,} agents {PHASES[0]}", forming, " s", *peers[0])
        yield Row(f"{size:,} agents {PHASES[1]}", shrinking, " s", *peers[1])
        limit = TAKEOVER_TO_FORMING if size == LARGE else None
        yield Row(f"{size:,} agents {PHASES[2]}", taking_over, " s", "forming", forming, ratio_at_most=limit)
    yield growth(phases, "Time", " ms", lambda phase: 1000 * phase.seconds)
    yield growth(phases, "Messages", "", lambda phase: phase.messages)
