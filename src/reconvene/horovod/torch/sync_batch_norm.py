import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from reconvene.horovod.core import world
from reconvene.horovod.core.negotiation import Op
from reconvene.horovod.torch.reductions import allreduce


class SyncBatchNorm(_BatchNorm):
    """Batch normalisation over the batches of all ranks together, which may differ in size."""

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        uses_the_batch = self.training or not self.track_running_stats
        if not uses_the_batch or len(world.current().members) == 1:
            return super().forward(input)
        mean, variance, count = _statistics(input)
        if self.training and self.track_running_stats:
            self._track(mean.detach(), variance.detach() * count / (count - 1).clamp(min=1))
        shape = [1, -1] + [1] * (input.dim() - 2)
        precise = torch.promote_types(input.dtype, torch.float32)
        scale = torch.rsqrt(variance + self.eps).to(precise)
        output = (input - mean.to(precise).view(shape)) * (
            scale * self.weight if self.affine else scale
        ).view(shape)
        return (output + self.bias.view(shape) if self.affine else output).to(input.dtype)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        weight = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        for running, value in ((self.running_mean, mean), (self.running_var, variance)):
            assert running is not None
            running.lerp_(value.to(running.dtype), weight)


def _statistics(input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Summed in float64, where the difference of the two moments keeps its digits."""
    others, ours = [0, *range(2, input.dim())], input.numel() // input.shape[1]
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    moments = torch.var_mean(values, others, correction=0) if ours else (values.sum(others),) * 2
    variance, mean = (each.double() for each in moments)
    count, first, second = allreduce(
        ours * torch.stack([torch.ones_like(mean), mean, variance + mean**2]), op=Op.Sum
    )
    return first / count, (second / count - (first / count) ** 2).clamp(min=0), count.detach()
