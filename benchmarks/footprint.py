"""The memory and idle CPU of the busiest agent while workers run, on one node and on two."""

import contextlib
import socket
import subprocess
import sys
import time

import psutil

from benchmarks import ENVIRONMENT, LAUNCHERS, WORKER, verdict

WATCH = 20.0
MEGABYTE = 1e6


def measure(launcher: list[str], nodes: int) -> tuple[float, float, float]:
    """The agent's resident MB and percent of a core, and its keeper's resident MB."""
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
        keepers = [child for child in agents[0].children() if child.name() == "reconvene-keep"]
        return (
            max(agent.memory_info().rss for agent in agents) / MEGABYTE,
            max(agent.cpu_percent() for agent in agents),
            sum(keeper.memory_info().rss for keeper in keepers) / MEGABYTE,
        )


def main() -> None:
    met = True
    for nodes in (1, 2):
        their_memory, their_cpu, _ = measure(LAUNCHERS["torchrun"], nodes)
        memory, cpu, keeper = measure(LAUNCHERS["reconvene"], nodes)
        print(f"{nodes} node(s): torchrun {their_memory:.0f} MB, {their_cpu:.1f}% of a core")
        print(f"  memory ratio {memory / their_memory:.2f}; the keeper holds {keeper:.0f} MB")
        met &= verdict("  agent memory", memory, 50, " MB") & verdict("  agent idle CPU", cpu, 1, "%")
    sys.exit(not met)


if __name__ == "__main__":
    main()
