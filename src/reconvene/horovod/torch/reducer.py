"""Watches a model's gradients, and has each reduced once its last backward pass is over."""

import collections
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from reconvene.horovod.common.process_sets import ProcessSet
from reconvene.horovod.core.negotiation import Kind, Op, RankRequest, Scales
from reconvene.horovod.core.world import current_world, has_world
from reconvene.horovod.torch import handles, operations
from reconvene.horovod.torch.buckets import BucketLayout, CpuStep, GpuStep
from reconvene.horovod.torch.compression import Compression

_instances: dict[object, Iterator[int]] = collections.defaultdict(itertools.count)


def _next_instance(names: object) -> int:
    """Numbers the optimizers that have these parameter names."""
    # Within an elastic function the count starts anew in each generation, as a new worker's does.
    runtime = current_world().runtime if has_world() else None
    generation = runtime.generation if runtime and runtime.in_function else 0
    return next(_instances[generation, hash(names)])


@dataclass(eq=False, repr=False)
class Reducer:
    """Reduces the gradients of one optimizer's parameters, step after step."""

    process_set: ProcessSet
    op: Op
    scales: Scales
    compression: Any
    groups: Sequence[Sequence[Tensor]]
    sparse_as_dense: bool
    restores_sparse: bool
    """Whether a sparse gradient that was reduced as a dense one is made sparse again."""
    passes_per_step: int = 1

    def __post_init__(self) -> None:
        self._densified: dict[Tensor, int] = {}
        """Parameters whose sparse gradients are reduced as dense ones, with their sparse dimensions."""
        self._names: dict[Tensor, str] = {}
        self._sparse: set[Tensor] = set()
        self._layout: BucketLayout | None = None
        """The buckets are laid out in the first step, which shows what is sparse."""
        self._instance: int | None = None
        self._generation = 0
        self._passes: dict[Tensor, int] = {}
        self._started: dict[Tensor, Callable[[], Tensor] | None] = {}
        """How to wait for each gradient that is on its way, or None if it is in a bucket."""
        self._step: CpuStep | GpuStep | None = None

    @property
    def is_in_flight(self) -> bool:
        """Whether a gradient has had its last backward pass, and has not been synchronised since."""
        self._drop_stale_step()
        return any(count >= self.passes_per_step for count in self._passes.values())

    def watch(self, parameters: Sequence[Tensor], all_names: Mapping[Tensor, str]) -> None:
        """Hooks those of the parameters that are new, in the order of the names."""
        wanted = set(parameters)
        names = {parameter: name for parameter, name in all_names.items() if parameter in wanted}
        if self._instance is None:
            self._instance = _next_instance((self.process_set.slots, *names.values()))
        on_gradient = weakref.WeakMethod(self._on_gradient)

        def hook(parameter: Tensor) -> None:
            if method := on_gradient():
                method(parameter)

        for parameter, name in names.items():
            if parameter.requires_grad and parameter not in self._names:
                self._names[parameter], self._layout = name, None
                weakref.finalize(self, parameter.register_post_accumulate_grad_hook(hook).remove)

    def synchronize(self) -> None:
        """Reduces what has not been started, with zeros for a missing gradient, and waits for it all."""
        if not self._has_peers():
            self.forget()
            return
        self._drop_stale_step()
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
        """Drops the present step. If peers have begun it with us, it is first carried out for their sake."""
        self._drop_stale_step()
        if self._started:
            self.synchronize()
        self._clear()

    def _clear(self) -> None:
        self._passes, self._started, self._step = {}, {}, None

    def _drop_stale_step(self) -> None:
        """Drops what was begun with the peers of a former generation."""
        generation = current_world().runtime.generation if has_world() else 0
        if generation != self._generation:
            self._generation = generation
            self._clear()

    def _has_peers(self) -> bool:
        if not has_world() or current_world().runtime.has_placeholder_group:
            return False
        return bool(self.process_set.included()) and len(self.process_set.ranks) > 1

    def _on_gradient(self, parameter: Tensor) -> None:
        self._drop_stale_step()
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
        if not self.sparse_as_dense:
            self._sparse = {each for each in self._names if each.grad is not None and each.grad.is_sparse}
        can_fuse = self.compression in (Compression.none, Compression.fp16)
        fused = {each: name for each, name in self._names.items() if can_fuse and each not in self._sparse}
        self._layout = BucketLayout(fused, self.groups, as_half=self.compression is Compression.fp16)

    def _start(self, parameter: Tensor) -> None:
        assert self._layout
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        name = self._names[parameter]
        if parameter in self._sparse:
            sparse = gradient if gradient.is_sparse else gradient.to_sparse(1)
            self._started[parameter] = operations.sparse_allreduce_async(
                sparse, name, self.op, self.process_set
            )
            return
        if gradient.is_sparse and self.restores_sparse:
            self._densified[parameter] = gradient.sparse_dim()
        elif parameter.grad is not None:
            self._densified.pop(parameter, None)
        if gradient.is_sparse or parameter.grad is None:
            parameter.grad = gradient = gradient.to_dense()
        if parameter in self._layout.bucket_of:
            self._step = self._step or self._begin_step(self._layout)
            self._started[parameter] = None
            self._step.add(parameter)
        else:
            packed, ctx = self.compression.compress(gradient.contiguous())
            in_flight = handles.start_reduction(
                Kind.ALLREDUCE, [packed], name, self.op, self.scales, self.process_set
            )
            self._started[parameter] = lambda: self.compression.decompress(in_flight.wait()[0], ctx)

    def _begin_step(self, layout: BucketLayout) -> CpuStep | GpuStep:
        engine = current_world().engine(self.process_set.slots, "DistributedOptimizer")
        instance = self._instance or 0
        request = RankRequest(
            Kind.GRADIENTS, layout.name, layout.tensors, self.op, self.scales, instance=instance
        )
        return GpuStep(layout, engine, request) if layout.is_on_gpu else CpuStep(layout, engine, request)
