"""Checks each node's interface, limits, versions and GPUs, and compares them between the nodes."""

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
# The free bytes of shared memory and of temporary space below which there is a warning.
MIN_SHM, MIN_TMP = 512 * MIB, 100 * MIB
# What a worker needs beside one socket for each other rank.
EXTRA_DESCRIPTORS = 256
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


class NodeReport(Struct, frozen=True):
    """What one node has found out about itself, and tells the others."""

    host: str
    address: str | None  # The one that Gloo will use.
    interface: str
    mtu: int
    versions: dict[str, str]
    gpus: int
    findings: list[Finding]
    port: int = 0  # Where it answers the check of the links, if it does.


def examine(script: str | None, *, has_own_gpu: bool) -> NodeReport:
    """Checks this node. `has_own_gpu` means that each worker is shown only its own GPU."""
    host, interface = socket.gethostname(), os.environ.get(INTERFACE_VARIABLE, "").partition(",")[0]
    address, state = _address_of(interface), psutil.net_if_stats().get(interface)
    versions = {
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        **gpu_versions(),
        "reconvene": reconvene.__version__,
    }
    gpus, findings = torch.cuda.device_count(), list(_check_limits(host))
    if not (address and state and state.isup):
        others = short_list(sorted(psutil.net_if_addrs()))
        fix = f"correct or unset {INTERFACE_VARIABLE} there"
        text = f"{host} has no working interface {interface!r}; it has {others}"
        findings.append(Finding("interfaces", Grade.ERROR, text, fix))
    if 0 < gpus < (workers := int(os.environ["LOCAL_WORLD_SIZE"])) and not has_own_gpu:
        text = f"{host} has {count(gpus, 'GPU')} for {workers} workers"
        fix = f"lower --nproc-per-node, or check {'HIP' if torch.version.hip else 'CUDA'}_VISIBLE_DEVICES"
        findings.append(Finding("devices", Grade.ERROR, text, fix))
    if script:
        try:
            versions[script] = hashlib.sha256(Path(script).read_bytes()).hexdigest()[:8]
        except OSError as error:
            text = f"{host} cannot read {script}: {error.strerror}"
            findings.append(
                Finding("versions", Grade.ERROR, text, "copy it there, or use a shared directory")
            )
    return NodeReport(host, address, interface, state.mtu if state else 0, versions, gpus, findings)


def compare(nodes: Sequence[NodeReport]) -> Iterator[Finding]:
    """Yields each node's own findings, and then what differs between the nodes."""
    yield from (finding for node in nodes for finding in node.findings)
    for name in dict.fromkeys(name for node in nodes for name in node.versions):
        versions = [(node.host, node.versions[name]) for node in nodes if name in node.versions]
        if values := _disagreement(versions):
            grade = Grade.ERROR if name in ("torch", "NCCL") else Grade.WARNING
            yield Finding("versions", grade, f"{name} is {values}", "use the same on every node")
    if values := _disagreement([(node.host, str(node.gpus)) for node in nodes]):
        text = f"the count of GPUs is {values}"
        yield Finding("devices", Grade.WARNING, text, "check `nvidia-smi` on the odd one")
    if values := _disagreement([(node.host, str(node.mtu)) for node in nodes if node.mtu]):
        yield Finding("interfaces", Grade.WARNING, f"the MTU is {values}", "give all nodes the same")
    if len({node.host for node in nodes}) > 1:
        for node in nodes:
            if node.address and addresses.is_loopback(node.address):
                text = f"{node.host} would use {node.interface}, which no other machine can reach"
                yield Finding("interfaces", Grade.ERROR, text, f"unset {INTERFACE_VARIABLE} there")


def summarize(nodes: Sequence[NodeReport]) -> Iterator[Finding]:
    """Yields an `ok` finding for each check, which is shown only if that check has found no problem."""
    used = list(dict.fromkeys(f"{node.host} {node.interface} {node.address}" for node in nodes))
    yield Finding("interfaces", Grade.OK, short_list(used))
    yield Finding("limits", Grade.OK, "enough open files, shared memory and temporary space")
    present = (f"{name} {each}" for name, each in nodes[0].versions.items() if each != ABSENT)
    yield Finding("versions", Grade.OK, ", ".join(present))
    gpus = count(nodes[0].gpus, "GPU") if nodes[0].gpus else "no GPUs"
    yield Finding("devices", Grade.OK, f"{gpus} on each node")


def _disagreement(values: Sequence[tuple[str, str]]) -> str:
    """Lists the values of these (host, value) pairs, the rarest first. Returns nothing if all agree."""
    hosts = defaultdict(list)
    for host, value in dict.fromkeys(values):
        hosts[value].append(host)
    if len(hosts) < 2:
        return ""
    groups = sorted(hosts.items(), key=lambda group: len(group[1]))
    return ", but ".join(f"{value} on {short_list(names)}" for value, names in groups[:4])


def _address_of(interface: str) -> str | None:
    entries = sorted(psutil.net_if_addrs().get(interface, ()), key=lambda each: each.family)
    return next((each.address for each in entries if each.family in (socket.AF_INET, socket.AF_INET6)), None)


def _check_limits(host: str) -> Iterator[Finding]:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if 0 <= files < (needed := int(os.environ["WORLD_SIZE"]) + EXTRA_DESCRIPTORS):
        text = f"{host} allows {files} open files"
        yield Finding("limits", Grade.ERROR, text, f"`ulimit -n {4 * needed}` there")
    for path, minimum, fix in (
        ("/dev/shm", MIN_SHM, "DataLoader workers and NCCL need more; in Docker, give --shm-size=8g"),
        (tempfile.gettempdir(), MIN_TMP, "free some, or set TMPDIR"),
    ):
        with log.suppress(OSError):
            if (free := shutil.disk_usage(path).free) < minimum:
                yield Finding("limits", Grade.WARNING, f"{host} has {free // MIB} MiB free in {path}", fix)
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if locked != resource.RLIM_INFINITY and any(Path("/sys/class/infiniband").glob("*")):
        text = f"{host} has InfiniBand, but may lock only {locked // MIB} MiB"
        yield Finding("limits", Grade.WARNING, text, "`ulimit -l unlimited` there")
