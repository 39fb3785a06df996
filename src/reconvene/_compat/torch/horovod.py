"""The private names of torch on which Horovod's interface is built."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules import batchnorm

from reconvene._compat import available, require

_FEATURE = "Horovod's interface"
require(dist.ProcessGroup, "_register_backend", "_set_default_backend", feature=_FEATURE)
require(torch, "Tensor._indices", "Tensor._values", feature=_FEATURE)
require(batchnorm, "_BatchNorm._check_input_dim", feature=_FEATURE)


def register_backend(group: dist.ProcessGroup, device_type: str, kind: Any, backend: Any) -> None:
    """Gives a group its backend for one type of device. That of the CPU also becomes the default."""
    group._register_backend(torch.device(device_type), kind, backend)
    if device_type == "cpu":
        group._set_default_backend(kind)


def indices_and_values(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the parts of a sparse tensor, which need not be coalesced."""
    return sparse._indices(), sparse._values()


def probe_step_hooks(optimizer: torch.optim.Optimizer) -> None:
    """Says so unless `without_hooks` knows the wrapper that torch has put around this optimizer's step."""
    available(
        type(optimizer),
        "step.hooked",
        "step.__wrapped__",
        otherwise="the optimizer's step hooks may run twice",
    )


def without_hooks(step: Any) -> Callable[..., Any]:
    """Returns an optimizer class's `step` without the wrapper that runs its hooks, if it has one."""
    return step.__wrapped__ if getattr(step, "hooked", False) else step  # type: ignore[no-any-return]


class BatchNormBase(batchnorm._BatchNorm):
    """torch's batch normalisation, for inputs of any shape that has a batch and channels."""

    def check_input(self, input: Tensor) -> None:
        """Raises ValueError if the input has too few dimensions."""
        self._check_input_dim(input)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")
