"""What can be checked on one node, and then compared between nodes."""

import hashlib
import os
import platform
import resource
import shutil
import socket
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
import torch
from msgspec import Struct

import reconvene
from reconvene import log
from reconvene.doctor.findings import Finding, Grade
from reconvene.doctor.gpus import ABSENT, gpu_versions
from reconvene.net import addresses
from reconvene.text import count, short_list

MIB = 2**20
LEAST_SHARED_MEMORY, LEAST_SCRATCH = 512 * MIB, 100 * MIB
# Beside one socket for each other rank.
DESCRIPTORS = 256
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


class Node(Struct, frozen=True):
    host: str
    address: str | None
    """That Gloo will use."""
    interface: str
    mtu: int
    versions: dict[str, str]
    gpus: int
    findings: list[Finding]
    port: int = 0


def examine(script: str | None, *, has_own_gpu: bool) -> Node:
    host, interface = socket.gethostname(), os.environ.get(INTERFACE_VARIABLE, "").partition(",")[0]
    address, state = _address_of(interface), psutil.net_if_stats().get(interface)
    versions = {
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        **gpu_versions(),
        "reconvene": reconvene.__version__,
    }
    gpus, findings = torch.cuda.device_count(), list(_limits(host))
    if not (address and state and state.isup):
        text = f"{host} has no working interface {interface!r}; it has {short_list(sorted(psutil.net_if_addrs()))}"
        findings.append(
            Finding("interfaces", Grade.ERROR, text, f"correct or unset {INTERFACE_VARIABLE} there")
        )
    if 0 < gpus < (workers := int(os.environ["LOCAL_WORLD_SIZE"])) and not has_own_gpu:
        text = f"{host} has {count(gpus, 'GPU')} for {workers} workers"
        mend = f"lower --nproc-per-node, or check {'HIP' if torch.version.hip else 'CUDA'}_VISIBLE_DEVICES"
        findings.append(Finding("devices", Grade.ERROR, text, mend))
    if script:
        try:
            versions[script] = hashlib.sha256(Path(script).read_bytes()).hexdigest()[:8]
        except OSError as error:
            text = f"{host} cannot read {script}: {error.strerror}"
            findings.append(Finding("versions", Grade.ERROR, text, "copy it there, or use a shared folder"))
    return Node(host, address, interface, state.mtu if state else 0, versions, gpus, findings)


def compare(nodes: Sequence[Node]) -> Iterator[Finding]:
    yield from (finding for node in nodes for finding in node.findings)
    for name in dict.fromkeys(name for node in nodes for name in node.versions):
        if spread := _spread([(node.host, node.versions[name]) for node in nodes if name in node.versions]):
            grade = Grade.ERROR if name in ("torch", "NCCL") else Grade.WARNING
            yield Finding("versions", grade, f"{name} is {spread}", "use the same on every node")
    if spread := _spread([(node.host, str(node.gpus)) for node in nodes]):
        yield Finding(
            "devices", Grade.WARNING, f"the count of GPUs is {spread}", "check `nvidia-smi` on the odd one"
        )
    if spread := _spread([(node.host, str(node.mtu)) for node in nodes if node.mtu]):
        yield Finding("interfaces", Grade.WARNING, f"the MTU is {spread}", "give all nodes the same")
    if len({node.host for node in nodes}) > 1:
        for node in nodes:
            if node.address and addresses.is_loopback(node.address):
                text = f"{node.host} would use {node.interface}, which no other machine can reach"
                yield Finding("interfaces", Grade.ERROR, text, f"unset {INTERFACE_VARIABLE} there")


def well(nodes: Sequence[Node]) -> Iterator[Finding]:
    """For each subject, if nothing else is found."""
    used = list(dict.fromkeys(f"{node.host} {node.interface} {node.address}" for node in nodes))
    yield Finding("interfaces", Grade.OK, short_list(used))
    yield Finding("limits", Grade.OK, "enough open files, shared memory and temporary space")
    present = (f"{name} {each}" for name, each in nodes[0].versions.items() if each != ABSENT)
    yield Finding("versions", Grade.OK, ", ".join(present))
    yield Finding(
        "devices", Grade.OK, f"{count(nodes[0].gpus, 'GPU') if nodes[0].gpus else 'no GPUs'} on each node"
    )


def _spread(values: Sequence[tuple[str, str]]) -> str:
    """Nothing if all hosts agree. Else the rarest first."""
    hosts = defaultdict(list)
    for host, value in dict.fromkeys(values):
        hosts[value].append(host)
    groups = sorted(hosts.items(), key=lambda group: len(group[1]))
    return (
        ", but ".join(f"{value} on {short_list(names)}" for value, names in groups[:4])
        if len(groups) > 1
        else ""
    )


def _address_of(interface: str) -> str | None:
    held = sorted(psutil.net_if_addrs().get(interface, ()), key=lambda each: each.family)
    return next((each.address for each in held if each.family in (socket.AF_INET, socket.AF_INET6)), None)


def _limits(host: str) -> Iterator[Finding]:
    files, needed = resource.getrlimit(resource.RLIMIT_NOFILE)[0], int(os.environ["WORLD_SIZE"]) + DESCRIPTORS
    if 0 <= files < needed:
        yield Finding(
            "limits", Grade.ERROR, f"{host} allows {files} open files", f"`ulimit -n {4 * needed}` there"
        )
    for folder, least, mend in (
        (
            "/dev/shm",
            LEAST_SHARED_MEMORY,
            "DataLoader workers and NCCL need more; in Docker, give --shm-size=8g",
        ),
        (tempfile.gettempdir(), LEAST_SCRATCH, "free some, or set TMPDIR"),
    ):
        with log.suppress(OSError):
            if (free := shutil.disk_usage(folder).free) < least:
                yield Finding("limits", Grade.WARNING, f"{host} has {free // MIB} MiB free in {folder}", mend)
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if locked != resource.RLIM_INFINITY and any(Path("/sys/class/infiniband").glob("*")):
        text = f"{host} has InfiniBand, but may lock only {locked // MIB} MiB"
        yield Finding("limits", Grade.WARNING, text, "`ulimit -l unlimited` there")
