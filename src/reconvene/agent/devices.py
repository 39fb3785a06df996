"""The variables that say which GPUs a process sees, on CUDA and on ROCm."""

from collections.abc import Mapping
from dataclasses import dataclass

CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Visible:
    """The GPUs that a process's variables leave it."""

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
    entries = [entry.strip() for entry in variables[source].split(",") if entry.strip()]
    if source == ROCR:
        entries = [str(position) for position in range(len(entries))]
    return Visible(source, tuple(entries))
