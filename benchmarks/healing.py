"""Time and memory of healing a new worker, and how healing and mirroring compare with a socket copy."""

import contextlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import ENVIRONMENT, LAUNCHERS
from benchmarks.rows import Row
from benchmarks.training import Training
from tests.support.network import Network

WORKER, LINK_WORKER, SOCKET_COPY = (
    str(Path(__file__).with_name(f"{name}.py")) for name in ("healing_worker", "link_worker", "socket_copy")
)
SMALL, LARGE = 125, 1000
FEW, MANY = 200, 10_000  # Tensors.
ROUNDS = 5
LINEAR = 1.5
LINK = 2
# So slow that the links are the limit, and not the cores that all hosts share.
MEGABITS, DONORS = 200, 3


def heal(megabytes: int) -> tuple[float, float, float]:
    """Seconds, and the peak memory of the new worker and of the survivor."""
    command = [*LAUNCHERS["reconvene"], "--nproc-per-node=2", "--max-restarts=1", WORKER, str(megabytes)]
    job = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=600)
    if job.returncode:
        sys.exit(job.stderr)
    healed, survivor = (re.search(rf"{who} (\S+) (\S+)", job.stdout) for who in ("healed", "survivor"))
    return float(healed[1]), float(healed[2]), float(survivor[2])


def socket_copy(megabytes: int, *options: str, megabits: int = 0, is_local: bool = False) -> float:
    """Seconds for a copy between two processes on namespace hosts."""
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Network(Path(folder))) as network:
        first, second = network.hosts("AB")
        if megabits:
            first.limit_sending(megabits)
        first.hold([*first.prefix, sys.executable, SOCKET_COPY, "send", str(megabytes)])
        words = [sys.executable, SOCKET_COPY, "receive", str(megabytes), first.address, *options]
        return float(subprocess.check_output([*(first if is_local else second).prefix, *words], timeout=600))


def job_on(hosts: str, nodes: str, *arguments: object) -> Training:
    flags = [f"--nnodes={nodes}", "--rdzv-backend=c10d", "--rdzv-endpoint=A"]
    command = [*LAUNCHERS["reconvene"], *flags, "--rdzv-conf=last_call_timeout=0", LINK_WORKER]
    return Training([*command, *map(str, arguments)], {"OMP_NUM_THREADS": "1"}, hosts)


def join(megabytes: int, tensors: int, donors: int = 1, megabits: int = 0) -> tuple[float, float]:
    """The seconds of healing a new node, and those for which it has prepared while the others trained."""
    *old, new = hosts = "ABCDEFGH"[: donors + 1]
    with job_on(hosts, f"{donors}:{len(hosts)}", "join", megabytes, tensors, len(hosts)) as training:
        for name in old:
            training.start(name)
        training.jobs["A"].wait_for(f"size {donors}", times=3)
        for host in training.hosts.values() if megabits else ():
            host.limit_sending(megabits)
        training.start(new)
        ((healing, preparing),) = training.jobs[new].wait_for(r"healed (\S+) (\S+)\n")
        return float(healing), float(preparing)


def mirror(megabytes: int) -> list[float]:
    """The seconds from each commit until its mirror is whole."""
    with job_on("AB", "2", "mirror", megabytes, FEW, ROUNDS) as training:
        for name in "AB":
            training.start(name)
        jobs = [job.ends_with(0) for job in training.jobs.values()]
        return [float(each) for job in jobs for each in re.findall(r"mirrored (\S+)", job.out)]


def on_one_node() -> Iterator[Row]:
    rounds = [(heal(SMALL), heal(LARGE), socket_copy(LARGE, is_local=True)) for _ in range(ROUNDS)]
    smalls, larges, copies = zip(*rounds, strict=True)
    measures = {"Time": " s", "The new worker's peak memory": " MB", "The survivor's": " MB"}
    times = LARGE // SMALL
    for column, (name, unit) in enumerate(measures.items()):
        ours, theirs = [each[column] for each in larges], [times * each[column] for each in smalls]
        peer = f"{times} times that for {SMALL} MB"
        yield Row(f"{name}, for {LARGE:,} MB of state", ours, unit, peer, theirs, ratio_at_most=LINEAR)
    ours = [seconds for seconds, *_ in larges]
    yield Row("1 GB healed on the same node", ours, " s", "A socket copy", copies, ratio_at_most=LINK)


def between_nodes() -> Iterator[Row]:
    rounds = [
        (join(LARGE, FEW), join(LARGE, MANY), socket_copy(LARGE), socket_copy(LARGE, "new"))
        for _ in range(ROUNDS)
    ]
    few, many, copies, new_copies = zip(*rounds, strict=True)
    peer = "A socket copy"
    yield Row(
        "1 GB healed onto a new node", [each[0] for each in few], " s", peer, copies, ratio_at_most=LINK
    )
    yield Row(
        "The same, with the time in which that node takes its memory",
        list(map(sum, few)),
        " s",
        "A socket copy into new memory",
        new_copies,
        ratio_at_most=LINK,
    )
    yield Row(
        f"1 GB in {MANY:,} tensors healed onto a new node", [each[0] for each in many], " s", peer, copies
    )
    ours, copies = mirror(LARGE), [socket_copy(LARGE) for _ in range(ROUNDS)]
    yield Row("1 GB mirrored", ours, " s", peer, copies, ratio_at_most=LINK)


def from_several_donors() -> Iterator[Row]:
    rounds = [
        (join(SMALL, FEW, DONORS, MEGABITS)[0], socket_copy(SMALL, megabits=MEGABITS)) for _ in range(ROUNDS)
    ]
    ours, copies = zip(*rounds, strict=True)
    measure = f"{SMALL} MB healed from {DONORS} nodes that each send {MEGABITS} Mbit/s"
    yield Row(measure, ours, " s", "A socket copy from one", copies, ratio_at_most=1.5 / DONORS)


def rows() -> Iterator[Row]:
    yield from on_one_node()
    yield from between_nodes()
    yield from from_several_donors()
