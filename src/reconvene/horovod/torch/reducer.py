"""Watches a model's gradients, and has each reduced once its last backward pass is over."""

import collections
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from reconvene.horovod.common.process_sets import ProcessSet
from reconvene.horovod.core import world
from reconvene.horovod.core.negotiation import Kind, Op
from reconvene.horovod.torch import reductions
from reconvene.horovod.torch.buckets import GpuStep, Layout, Step
from reconvene.horovod.torch.compression import Compression

_made: collections.Counter[object] = collections.Counter()


def _count_twins(names: object) -> int:
    """Within an elastic function the count starts anew in each generation, as a new worker's does."""
    run = world.current().run if world.is_started() else None
    key = (run.generation if run and run.in_function else 0, hash(names))
    _made[key] += 1
    return _made[key] - 1


class Reducer:
    def __init__(
        self,
        process_set: ProcessSet,
        op: Op,
        scales: tuple[float, float],
        compression: Any,
        groups: Sequence[Sequence[Tensor]],
        *,
        sparse_as_dense: bool,
        restores_sparse: bool,
    ) -> None:
        self.passes_per_step = 1
        self._where = process_set
        self._op = op
        self._scales = scales
        self._compression = compression
        self._groups = groups
        self._sparse_as_dense = sparse_as_dense
        self._restores_sparse = restores_sparse
        self._densified: dict[Tensor, int] = {}
        """Parameters whose sparse gradients are reduced as dense ones, with their sparse dimensions."""
        self._names: dict[Tensor, str] = {}
        self._sparse: set[Tensor] = set()
        self._layout: Layout | None = None
        """Made in the first step, which shows what is sparse."""
        self._twin: int | None = None
        self._generation = 0
        self._passes: dict[Tensor, int] = {}
        self._started: dict[Tensor, Callable[[], Tensor] | None] = {}
        self._step: Step | GpuStep | None = None

    @property
    def is_in_flight(self) -> bool:
        return self._is_current() and any(count >= self.passes_per_step for count in self._passes.values())

    def watch(self, names: Mapping[Tensor, str]) -> None:
        if self._twin is None:
            self._twin = _count_twins((self._where.slots, *names.values()))
        on_gradient = weakref.WeakMethod(self._on_gradient)

        def hook(parameter: Tensor) -> None:
            if method := on_gradient():
                method(parameter)

        for parameter, name in names.items():
            if parameter.requires_grad and parameter not in self._names:
                self._names[parameter], self._layout = name, None
                weakref.finalize(self, parameter.register_post_accumulate_grad_hook(hook).remove)

    def synchronize(self) -> None:
        if not self._has_peers():
            self.forget()
            return
        self._is_current()
        try:
            if self._layout is None:
                self._lay_out()
            for parameter in [each for each in self._names if each not in self._started]:
                self._start(parameter)
            if self._step:
                self._step.finish()
            for parameter, result in self._started.items():
                if result:
                    parameter.grad = result()
            for parameter, dimensions in self._densified.items():
                assert parameter.grad is not None
                parameter.grad = parameter.grad.to_sparse(dimensions)
        finally:
            self._clear()

    def forget(self) -> None:
        """Peers that have begun a step with us need its end, so that is still carried out."""
        if self._is_current() and self._started:
            self.synchronize()
        self._clear()

    def _clear(self) -> None:
        self._passes, self._started, self._step = {}, {}, None

    def _is_current(self) -> bool:
        """What was begun with former peers is dropped."""
        generation = world.current().run.generation if world.is_started() else 0
        if generation == self._generation:
            return True
        self._generation = generation
        self._clear()
        return False

    def _has_peers(self) -> bool:
        if not world.is_started() or world.current().run.is_alone:
            return False
        return bool(self._where.included()) and len(self._where.ranks) > 1

    def _on_gradient(self, parameter: Tensor) -> None:
        self._is_current()
        if not (self._passes or self._has_peers()):
            return
        count = self._passes[parameter] = self._passes.get(parameter, 0) + 1
        if count > self.passes_per_step:
            raise AssertionError(
                "Gradients were computed more than backward_passes_per_step times before call to step(). "
                "Increase backward_passes_per_step to accumulate gradients locally. "
                f"It is {self.passes_per_step}, and the parameter is {self._names[parameter]}."
            )
        if count == self.passes_per_step and self._layout:
            self._start(parameter)

    def _lay_out(self) -> None:
        if not self._sparse_as_dense:
            self._sparse = {each for each in self._names if each.grad is not None and each.grad.is_sparse}
        can_fuse = self._compression in (Compression.none, Compression.fp16)
        fused = {each: name for each, name in self._names.items() if can_fuse and each not in self._sparse}
        self._layout = Layout(fused, self._groups, as_half=self._compression is Compression.fp16)

    def _start(self, parameter: Tensor) -> None:
        assert self._layout
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        name = self._names[parameter]
        if parameter in self._sparse:
            sparse = gradient if gradient.is_sparse else gradient.to_sparse(1)
            self._started[parameter] = reductions.sparse_allreduce_async(sparse, name, self._op, self._where)
            return
        if gradient.is_sparse and self._restores_sparse:
            self._densified[parameter] = gradient.sparse_dim()
        elif parameter.grad is not None:
            self._densified.pop(parameter, None)
        if gradient.is_sparse or parameter.grad is None:
            parameter.grad = gradient = gradient.to_dense()
        if parameter in self._layout.bucket_of:
            if self._step is None:
                engine = world.current().engine(self._where.slots, "DistributedOptimizer")
                kind = GpuStep if self._layout.is_on_gpu else Step
                self._step = kind(self._layout, engine, self._op, self._scales, self._twin or 0)
            self._started[parameter] = None
            self._step.add(parameter)
        else:
            packed, ctx = self._compression.compress(gradient.contiguous())
            pending = reductions.start(Kind.ALLREDUCE, [packed], name, self._op, self._scales, self._where)
            self._started[parameter] = lambda: self._compression.decompress(pending.wait()[0], ctx)
