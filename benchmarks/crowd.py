"""Many agents without workers in one process, each with sockets of its own.

It prints `ready`, and starts at the first line of its input. Then it prints one JSON line each time
that all of its agents have started a generation, and `quiet` once they have opened their watches after
the first. At each further line of its input it counts messages from 0 again.
"""

import argparse
import asyncio
import collections
import gc
import json
import os
import secrets
import sys
import threading
import time

from reconvene.membership import events as e
from reconvene.membership import messages as m
from reconvene.membership.clock import default_heartbeat_timeout
from reconvene.membership.model import JobPolicy, Node, StoreAddress
from reconvene.net.addresses import Endpoint
from reconvene.net.channel import Channel
from reconvene.net.connections import allow_many_connections
from reconvene.net.credentials import Credentials
from reconvene.rendezvous.config import Rendezvous
from reconvene.rendezvous.session import Session

# Its default would add 30 s to the second rendezvous.
TORCH_LAST_CALL = 3
# More would wait so long for their turn in this process that their calls time out.
MAX_ARRIVING = 64
# Seconds in which no watch is opened.
QUIET = 1.0


class Tally:
    def __init__(self, agents: int) -> None:
        self.messages = self.watches = 0
        self._agents = agents
        self._started: collections.Counter[int] = collections.Counter()
        self._lock = threading.Lock()

    def started(self, generation: int, size: int) -> None:
        with self._lock:
            self._started[generation] += 1
            if self._started[generation] == self._agents:
                line = {"generation": generation, "size": size, "time": time.monotonic()}
                print(json.dumps({**line, "messages": self.messages}), flush=True)

    async def report_quiet(self) -> None:
        earlier = None
        while self._started[1] < self._agents or earlier != self.watches:
            earlier = self.watches if self._started[1] == self._agents else None
            await asyncio.sleep(QUIET)
        print("quiet", flush=True)


async def run_ours(arguments: argparse.Namespace, tally: Tally) -> None:
    send, timeout = Channel.send, default_heartbeat_timeout(arguments.max)

    def send_and_count(channel: Channel, message) -> None:
        tally.messages += type(message) not in (m.Heartbeat, m.HeartbeatAck)
        tally.watches += type(message) is m.OpenWatch
        if type(message) is m.Join:
            arriving.release()
        send(channel, message)

    def count_anew() -> None:
        if not os.read(0, 1):
            os._exit(0)  # The benchmark is gone.
        tally.messages = 0

    async def agent(tasks: asyncio.TaskGroup, number: int) -> None:
        await arriving.acquire()
        config = Rendezvous(
            JobPolicy("crowd", arguments.min, arguments.max, heartbeat_timeout=timeout),
            Endpoint("127.0.0.1", arguments.port),
            hosts_endpoint=arguments.serves,
            credentials=Credentials(b"token"),
        )
        id = f"{arguments.succeeds:016}" if arguments.succeeds else secrets.token_hex(8)
        node = Node(id, f"host-{os.getpid()}-{number}", os.getpid(), workers=8)
        session = Session(config, node, say=lambda reason: None)
        tasks.create_task(session.run())
        await asyncio.sleep(0)
        session.report(e.Loaded())
        while True:
            match await session.orders.get():
                case e.PrepareWorkers(ticket):
                    session.report(e.Prepared(ticket, StoreAddress(1, served=True)))
                case e.Start(assignment):
                    tally.started(assignment.generation, assignment.node_count)
                case e.Finish(outcome):
                    sys.exit(str(outcome.reason))

    Channel.send = send_and_count
    loop, arriving = asyncio.get_running_loop(), asyncio.Semaphore(MAX_ARRIVING)
    loop.add_reader(0, count_anew)
    if arguments.agents > 1:
        gc.disable()  # A collection would go through all agents' objects, and stop them all.
        os.nice(5)  # A coordinator has a process of its own, and so should have a core.
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(tally.report_quiet())
        for number in range(arguments.agents):
            tasks.create_task(agent(tasks, number))


def run_torchs(arguments: argparse.Namespace, tally: Tally) -> None:
    """The second line of input tells the agents of the loss, as their workers' errors would."""
    from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

    loss = threading.Event()

    def agent() -> None:
        settings = {"is_host": arguments.serves, "last_call_timeout": TORCH_LAST_CALL}
        endpoint = f"127.0.0.1:{arguments.port}"
        handler = registry.get_rendezvous_handler(
            RendezvousParameters(
                "c10d", endpoint, "crowd", arguments.min, arguments.max, "127.0.0.1", **settings
            )
        )
        generation = 1
        while True:
            size = handler.next_rendezvous().world_size
            if generation == 1 and size < arguments.max:
                continue
            tally.started(generation, size)
            generation += 1
            loss.wait()
            if size == arguments.min:
                threading.Event().wait()

    for _ in range(arguments.agents):
        threading.Thread(target=agent).start()
    sys.stdin.readline()
    loss.set()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rendezvous", choices=["reconvene", "torch"])
    for name in ("agents", "min", "max", "port"):
        parser.add_argument(name, type=int)
    parser.add_argument("--serves", action="store_true")
    parser.add_argument("--succeeds", type=int, metavar="PLACE", help="its place in the succession")
    arguments = parser.parse_args()
    allow_many_connections()
    if arguments.rendezvous == "torch":
        import torch.distributed.elastic.rendezvous  # noqa: F401  Not part of the time.
    print("ready", flush=True)
    sys.stdin.readline()
    if arguments.rendezvous == "torch":
        run_torchs(arguments, Tally(arguments.agents))
    else:
        asyncio.run(run_ours(arguments, Tally(arguments.agents)))


if __name__ == "__main__":
    main()
