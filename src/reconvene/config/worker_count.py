"""Turns --nproc-per-node into a number."""

import math
import os
import subprocess
import sys
from pathlib import Path

from reconvene import log
from reconvene._compat import cgroups
from reconvene.config import values
from reconvene.constants import MAX_WORKERS

PROBE_DEADLINE = 300.0
EXPECTED = f"a number from 1 to {MAX_WORKERS}, cpu, gpu, xpu or auto"

# Run in a child, as the agent never imports torch.
_COUNT_DEVICES = """
import sys, torch
kind = sys.argv[1]
devices = torch.accelerator if kind == "auto" else getattr(torch, "cuda" if kind == "gpu" else kind, None)
print(devices.device_count() if hasattr(devices, "device_count") and devices.is_available() else 0)
"""


def worker_count(text: str) -> int:
    """Returns the number of workers that the flag means here. Raises ValueError if there is none."""
    kind = text.strip()
    if kind == "cpu":
        return usable_cpus()
    if kind == "auto":
        return (_device_count(kind) if _torch_may_have_devices() else 0) or usable_cpus()
    if kind.isidentifier():
        if count := _device_count(kind):
            return count
        raise ValueError(f"torch finds no {kind} device here; expected a number, cpu, gpu, xpu or auto")
    with log.suppress(ValueError):
        if 0 < (count := values.whole_number(kind)) <= MAX_WORKERS:
            return count
    raise ValueError(f"expected {EXPECTED}")


def usable_cpus(proc: Path = Path("/proc/self")) -> int:
    """Returns the smaller of the affinity mask's size and the tightest CPU quota, rounded up."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = filter(None, map(_quota, cgroups.folders("cpu", proc)))
    return min([allowed, *map(math.ceil, quotas)])


def _quota(folder: Path) -> float | None:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with log.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            return quota / period if quota > 0 else None
    return None


def _torch_may_have_devices() -> bool:
    import importlib.metadata  # Slow to load, and seldom needed.

    try:
        cpu_build = importlib.metadata.version("torch").endswith("+cpu")
    except importlib.metadata.PackageNotFoundError as error:
        log.swallowed(error)
        return False
    return not cpu_build or bool(importlib.metadata.entry_points(group="torch.backends"))


def _device_count(kind: str) -> int:
    command = [sys.executable, "-P", "-c", _COUNT_DEVICES, kind]
    try:
        probe = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=PROBE_DEADLINE
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"torch did not count its devices within {PROBE_DEADLINE:g} s") from None
    if probe.returncode:
        why = probe.stderr.strip().rpartition("\n")[2] or f"exit code {probe.returncode}"
        raise ValueError(f"torch could not count its devices: {why}")
    return int(probe.stdout.split()[-1])
