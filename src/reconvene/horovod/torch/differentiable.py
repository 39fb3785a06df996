from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Forward = Callable[[Sequence[Tensor]], list[Tensor]]
Backward = Callable[[list[Tensor]], list[Tensor]]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Forward, backward: Backward, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.collective_backward = backward
        return tuple(forward(tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.collective_backward([gradient.contiguous() for gradient in gradients])


def differentiable(forward: Forward, backward: Backward, tensors: Sequence[Tensor]) -> list[Tensor]:
    if torch.is_grad_enabled() and any(getattr(tensor, "requires_grad", False) for tensor in tensors):
        return list(_Collective.apply(forward, backward, *tensors))  # type: ignore[no-untyped-call]
    return forward(tensors)
