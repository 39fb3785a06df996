"""The variables that say which GPUs a process sees, on CUDA and on ROCm."""

from collections.abc import Mapping
from dataclasses import dataclass

CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Visible:
    source: str
    """The variable that decides."""
    devices: tuple[str, ...]
    """What selects each device in `CUDA_VISIBLE_DEVICES` or `HIP_VISIBLE_DEVICES`."""


def visible(variables: Mapping[str, str]) -> Visible | None:
    """Returns the devices that the variables leave, or None if they hide none."""
    # ROCm applies ROCR's list first. HIP's, or else CUDA's, then picks from what is left by position.
    source = HIP if variables.get(HIP) else next((name for name in (CUDA, ROCR) if name in variables), None)
    if source is None:
        return None
    entries = tuple(filter(None, map(str.strip, variables[source].split(","))))
    return Visible(source, tuple(map(str, range(len(entries)))) if source == ROCR else entries)
