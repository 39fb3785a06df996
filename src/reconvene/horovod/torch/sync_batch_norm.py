"""Batch normalisation across ranks."""

import torch
from torch import Tensor

from reconvene._compat.torch.horovod import BatchNormBase
from reconvene.horovod.core.negotiation import Op
from reconvene.horovod.core.world import current_world
from reconvene.horovod.torch.operations import allreduce


class SyncBatchNorm(BatchNormBase):
    """Normalises over the batches of all ranks, which may differ in size. It takes torch's arguments."""

    def forward(self, input: Tensor) -> Tensor:
        """Returns the normalised input. Wherever it uses the batch's statistics, every rank must call it."""
        self.check_input(input)
        uses_the_batch = self.training or not self.track_running_stats
        if not uses_the_batch or len(current_world().members) == 1:
            return super().forward(input)
        mean, variance, count = _statistics(input)
        if self.training and self.track_running_stats:
            self._track(mean.detach(), variance.detach() * count / (count - 1).clamp(min=1))
        shape = [1, -1] + [1] * (input.dim() - 2)
        precise = torch.promote_types(input.dtype, torch.float32)
        scale = torch.rsqrt(variance + self.eps).to(precise)
        if self.affine:
            scale = scale * self.weight
        output = (input - mean.to(precise).view(shape)) * scale.view(shape)
        return (output + self.bias.view(shape) if self.affine else output).to(input.dtype)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        weight = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        for running, value in ((self.running_mean, mean), (self.running_var, variance)):
            assert running is not None
            running.lerp_(value.to(running.dtype), weight)


def _statistics(input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each channel's mean, variance and number of samples over all ranks."""
    dimensions, samples = [0, *range(2, input.dim())], input.numel() // input.shape[1]
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    moments = torch.var_mean(values, dimensions, correction=0) if samples else (values.sum(dimensions),) * 2
    # In float64, the difference of the two moments keeps its digits.
    variance, mean = (each.double() for each in moments)
    sums = samples * torch.stack([torch.ones_like(mean), mean, variance + mean**2])
    count, first, second = allreduce(sums, op=Op.Sum)
    return first / count, (second / count - (first / count) ** 2).clamp(min=0), count.detach()
