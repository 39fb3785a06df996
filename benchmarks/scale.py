"""Agents without workers form a job over real sockets, and then lose a tenth of their number."""

import argparse
import contextlib
import json
import os
import select
import socket
import subprocess
import sys
import time
from typing import NamedTuple

from benchmarks import verdict

SIZES = (64, 128, 256, 512, 1024)
PATIENCE = 120.0
# Longer than the silence that evicts.
WATCH = 7.0
HEAD_START = 2.0
LINEAR = 2.0
TAKEOVER = "the coordinator among them"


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
        self.messages = 0

    def tell(self) -> None:
        self.process.stdin.write(b"\n")

    def line(self, deadline: float) -> bytes:
        readable = select.select([self.process.stdout], [], [], max(deadline - time.monotonic(), 0))[0]
        if not (line := readable and self.process.stdout.readline()):
            raise TimeoutError
        return line


def await_generation(crowds: list[Crowd], size: int, began: float) -> tuple[Phase, int]:
    """And that generation's number."""
    ended, messages = began, 0
    for crowd in crowds:
        while (report := json.loads(crowd.line(began + PATIENCE)))["size"] != size:
            pass
        ended = max(ended, report["time"])
        messages += report["messages"] - crowd.messages
        crowd.messages = report["messages"]
    return Phase(ended - began, messages), report["generation"]


def measure(rendezvous: str, size: int, *, lose_coordinator: bool) -> tuple[Phase, Phase]:
    lost = size // 10
    rest = size - lost - (not lose_coordinator)
    with contextlib.ExitStack() as cleanup:
        reserved = cleanup.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        job = (size - lost, size, reserved.getsockname()[1])
        first = Crowd(cleanup, rendezvous, 1, *job, "--serves")
        counts = (lost - lose_coordinator, rest // 2, rest - rest // 2)
        doomed, *others = (Crowd(cleanup, rendezvous, count, *job) for count in counts)
        for crowd in (first, doomed, *others):
            crowd.line(time.monotonic() + PATIENCE)
        first.tell()
        time.sleep(HEAD_START)

        began = time.monotonic()
        for crowd in (doomed, *others):
            crowd.tell()
        formed, _ = await_generation([first, doomed, *others], size, began)
        time.sleep(WATCH)

        victims, survivors = ([first, doomed], others) if lose_coordinator else ([doomed], [first, *others])
        began = time.monotonic()
        for crowd in victims:
            crowd.process.kill()
        for crowd in survivors:
            crowd.tell()
        shrunk, generation = await_generation(survivors, size - lost, began)
        if rendezvous == "reconvene":
            more = select.select([crowd.process.stdout for crowd in survivors], [], [], WATCH)[0]
            if generation != 2 or more:
                sys.exit(f"a false eviction among {size} agents")
        return formed, shrunk


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--without-torch", action="store_true")
    arguments = parser.parse_args()
    ours, torch_manages = {}, not arguments.without_torch
    for size in arguments.sizes:
        formed, shrunk = measure("reconvene", size, lose_coordinator=False)
        _, taken_over = measure("reconvene", size, lose_coordinator=True)
        ours[size] = {"form": formed, "lose a tenth": shrunk, TAKEOVER: taken_over}
        phases = (
            f"{name} {each.seconds:.2f} s, {each.messages} messages" for name, each in ours[size].items()
        )
        print(f"{size} agents\n  reconvene: {'; '.join(phases)}", flush=True)
        try:
            if torch_manages:
                formed, shrunk = measure("torch", size, lose_coordinator=False)
                print(
                    f"  torch: form {formed.seconds:.2f} s; lose a tenth {shrunk.seconds:.2f} s", flush=True
                )
        except TimeoutError:
            torch_manages = False
            print(f"  torch: failed, or not done in {PATIENCE:g} s", flush=True)

    smallest, largest, met = min(ours), max(ours), True
    print(f"cost per agent among {largest}, over that among {smallest}")
    for name, large in ours[largest].items():
        for what, small_cost, large_cost in zip(Phase._fields, ours[smallest][name], large, strict=True):
            ratio = large_cost / largest / (small_cost / smallest)
            if (name, what) == (TAKEOVER, "seconds"):
                # Each agent reads the whole roster then. Here they do so one after another.
                print(f"  {name}, {what}: {ratio:.3g}")
            else:
                met &= verdict(f"  {name}, {what}", ratio, LINEAR)
    sys.exit(not met)


if __name__ == "__main__":
    main()
