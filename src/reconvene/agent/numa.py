"""Chooses the CPUs near each worker's GPU for `--numa-binding`, by the rules of torchrun's four modes."""

import asyncio
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path

from reconvene._compat.linux import IS_LINUX
from reconvene.agent import subprocesses
from reconvene.config.node import NodeConfig
from reconvene.spec import NumaMode

SYSFS = Path("/sys")
PROBE_DEADLINE = 300.0

# Only the driver knows in which order a process sees the devices. Asking starts CUDA, after which a process
# cannot fork workers, so a child asks that does nothing else.
_LIST_DEVICES = """
import sys, torch
if not torch.accelerator.is_available():
    sys.exit("torch finds no GPU here")
module = torch.get_device_module(torch.accelerator.current_accelerator())
for index in range(module.device_count()):
    found = module.get_device_properties(index)
    if not hasattr(found, "pci_bus_id"):
        sys.exit(f"torch {torch.__version__} does not give the PCI addresses of its devices")
    print(f"\\npci {found.pci_domain_id:04x}:{found.pci_bus_id:02x}:{found.pci_device_id:02x}.0")
"""


class CannotBind(Exception):
    """A worker cannot be bound, for the reason that the text gives."""


async def cpus_of_workers(
    config: NodeConfig, variables: Mapping[str, str], say: Callable[[str], None]
) -> dict[int, list[int]]:
    """Returns the CPUs of the workers that can be bound, by local rank, and says why others cannot."""
    if config.spec.numa_binding is None:
        return {}
    try:
        if not IS_LINUX:
            raise CannotBind("it needs Linux")
        machine = Machine(SYSFS, await _pci_addresses(variables), os.sched_getaffinity(0))
    except CannotBind as reason:
        say(f"--numa-binding leaves the workers unbound: {reason}")
        return {}
    bound, reasons, mode = {}, [], config.spec.numa_binding
    for local_rank in range(config.workers):
        try:
            bound[local_rank] = machine.cpus_for(config.spec.first_local_rank + local_rank, mode)
        except CannotBind as reason:
            reasons.append(reason)
    if reasons:
        which = f"{len(reasons)} of {config.workers}" if bound else "the"
        say(f"--numa-binding leaves {which} workers unbound: {reasons[0]}")
    return bound


class Machine:
    """Reads from sysfs how the given devices and the allowed CPUs lie to each other."""

    def __init__(self, sysfs: Path, pci_addresses: Sequence[str], allowed: Collection[int]) -> None:
        self._devices = [sysfs / "bus/pci/devices" / address for address in pci_addresses]
        self._system = sysfs / "devices/system"
        self._allowed = allowed

    def cpus_for(self, device: int, mode: NumaMode) -> list[int]:
        """Returns the CPUs, in order, for the worker on this device. It raises CannotBind if it has none."""
        if device >= len(self._devices):
            raise CannotBind(f"there is no GPU {device}")
        try:
            return sorted(self._choose(device, mode))
        except OSError as error:
            raise CannotBind(f"cannot read {error.filename}: {error.strerror}") from None
        except ValueError as error:
            raise CannotBind(f"cannot make sense of {self._system}: {error}") from None

    def _choose(self, device: int, mode: NumaMode) -> Iterable[int]:
        node = self._node_of(device)
        if not (cpus := self._cpus_of(node)):
            raise CannotBind(f"this process may use no CPU of NUMA node {node}, which has GPU {device}")
        if mode is NumaMode.NODE:
            return cpus
        if mode is NumaMode.SOCKET:
            nodes = map(self._cpus_of, _numbers(self._system / "node/online"))
            socket = self._socket_of(cpus[0])
            return [cpu for each in nodes if each and self._socket_of(each[0]) == socket for cpu in each]
        neighbours = [each for each in range(len(self._devices)) if self._node_of(each) == node]
        position = neighbours.index(device)
        if mode is NumaMode.CORE_COMPLEX:
            complexes = sorted(_grouped(cpus, self._last_cache_of), key=len, reverse=True)
            return complexes[position % len(complexes)]
        cores = _grouped(cpus, self._core_of)
        share, extra = divmod(len(cores), len(neighbours))
        if not share:
            raise CannotBind(f"NUMA node {node} has fewer usable cores than its {len(neighbours)} GPUs")
        start, end = (each * share + min(each, extra) for each in (position, position + 1))
        return [cpu for core in cores[start:end] for cpu in core]

    def _node_of(self, device: int) -> int:
        # It is -1 where the firmware does not say, as is usual with a single node.
        return max(int((self._devices[device] / "numa_node").read_text()), 0)

    def _cpus_of(self, node: int) -> list[int]:
        return [cpu for cpu in _numbers(self._system / f"node/node{node}/cpulist") if cpu in self._allowed]

    def _socket_of(self, cpu: int) -> int:
        return int((self._system / f"cpu/cpu{cpu}/topology/physical_package_id").read_text())

    def _core_of(self, cpu: int) -> int:
        """Returns the first CPU of the same physical core."""
        return min(_numbers(self._system / f"cpu/cpu{cpu}/topology/thread_siblings_list"))

    def _last_cache_of(self, cpu: int) -> int:
        """Returns the first CPU that shares this one's last level of data cache."""
        caches = [
            cache
            for cache in sorted((self._system / f"cpu/cpu{cpu}/cache").iterdir())
            if cache.name.startswith("index") and (cache / "type").read_text().strip() != "Instruction"
        ]
        last = max(caches, key=lambda cache: int((cache / "level").read_text()))
        return min(_numbers(last / "shared_cpu_list"))


def _numbers(file: Path) -> list[int]:
    """Reads a list such as `0-3,8`."""
    spans = re.findall(r"([0-9]+)(?:-([0-9]+))?", file.read_text())
    return [number for first, last in spans for number in range(int(first), int(last or first) + 1)]


def _grouped(cpus: Iterable[int], key: Callable[[int], int]) -> list[list[int]]:
    groups = defaultdict(list)
    for cpu in cpus:
        groups[key(cpu)].append(cpu)
    return [groups[each] for each in sorted(groups)]


async def _pci_addresses(variables: Mapping[str, str]) -> list[str]:
    """Returns the addresses of the devices that a process with these variables sees, in its order."""
    probe = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-c", _LIST_DEVICES),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=variables,
        start_new_session=True,
    )
    try:
        async with subprocesses.deadline(probe, PROBE_DEADLINE):
            out, err = (each.decode(errors="replace") for each in await probe.communicate())
    except TimeoutError:
        raise CannotBind(f"torch did not list its devices within {PROBE_DEADLINE:g} s") from None
    if probe.returncode:
        last_line = err.strip().rpartition("\n")[2]
        raise CannotBind(last_line or f"torch ended with status {probe.returncode} while listing its devices")
    return re.findall(r"^pci (\S+)$", out, re.MULTILINE)
