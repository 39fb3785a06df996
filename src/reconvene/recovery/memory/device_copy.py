"""Copies a commit from GPUs into pinned host memory, beside the next forward and backward pass.

After an optimizer's step, parameters and its state go on a side stream, which the next step waits for. A
script may change them sooner, as weight clipping does. So their norms are taken before and after the copy. If
those differ, that commit is dropped, and later ones are copied on the script's own stream.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from reconvene import log
from reconvene._compat.torch import cuda_memory
from reconvene._compat.torch.state import copy_all

logger = log.get_logger(__name__)


class DeviceCopier:
    """Copies a worker's commits from its GPUs, one at a time, and has the next step wait for that."""

    def __init__(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        self._hooks = [optimizer.register_step_pre_hook(self._fence) for optimizer in optimizers]
        self._overlaps = True
        self._has_stepped = False  # Since the last commit. A script that has not may write by hand.
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._unfenced: list[tuple[torch.device, torch.cuda.Event]] = []
        self._waiter = ThreadPoolExecutor(1, "reconvene-commit")
        self._pending: Future[None] | None = None

    def start(
        self,
        targets: Sequence[Tensor],
        sources: Sequence[Tensor],
        only_steps_change: Sequence[bool],
        on_end: Callable[[bool], None],
    ) -> None:
        """Queues the copies. Another thread calls `on_end` after them, with whether they are right."""
        groups: dict[tuple[torch.device, bool], tuple[list[Tensor], list[Tensor]]] = {}
        overlaps, self._has_stepped = self._overlaps and self._has_stepped, False
        for target, source, is_steady in zip(targets, sources, only_steps_change, strict=True):
            may_wait = overlaps and is_steady and source.is_floating_point() and source.numel() > 0
            its_targets, its_sources = groups.setdefault((source.device, may_wait), ([], []))
            its_targets.append(target)
            its_sources.append(source.detach())
        events, verdicts = [], []
        for (device, may_wait), (its_targets, its_sources) in groups.items():
            if device.type != "cuda":
                copy_all(its_targets, its_sources)
                continue
            with torch.cuda.device(device):
                stream = torch.cuda.current_stream()
                if may_wait:
                    verdicts.append(self._copy_aside(device, its_targets, its_sources))
                    stream = self._streams[device]
                else:
                    _queue(its_targets, its_sources)
                event = torch.cuda.Event(blocking=True)
                event.record(stream)
            events.append((device, event))
            if may_wait:
                self._unfenced.append((device, event))

        def finish(_keep_alive: object) -> None:
            for device, event in events:
                with torch.cuda.device(device):  # A new thread is on GPU 0, and would make a context there.
                    event.synchronize()
            if not (is_right := all(verdicts)):
                logger.info("the script changes its parameters between steps, so commits no longer overlap")
                self._overlaps = False
            on_end(is_right)

        self._pending = self._waiter.submit(finish, groups)

    def wait(self) -> None:
        """Waits for the last copy. It depends on no peer, as a commit first waits for all collectives."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()
        self._unfenced.clear()

    def close(self) -> None:
        """Waits for the last copy, and leaves the optimizers as they were."""
        for hook in self._hooks:
            hook.remove()
        self._waiter.shutdown()

    def _copy_aside(self, device: torch.device, targets: list[Tensor], sources: list[Tensor]) -> Tensor:
        """Copies on the side stream. Returns a flag on the CPU that will be set if no source changed."""
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        side = self._streams[device]
        verdict = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=True)
        before = cuda_memory.norms(sources)
        before.record_stream(side)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            _queue(targets, sources)
            is_same = torch.isclose(before, cuda_memory.norms(sources), rtol=0, atol=0, equal_nan=True)
            verdict.copy_(is_same.all(), non_blocking=True)
        return verdict

    def _fence(self, *_: object) -> None:
        self._has_stepped = True
        while self._unfenced:
            device, event = self._unfenced.pop()
            torch.cuda.current_stream(device).wait_event(event)


_tried: set[int] = set()  # The addresses of the mappings that are pinned, or that could not be.


def pin(data: Tensor, device: torch.device) -> None:
    """Pins a file's mapping for as long as this tensor lives. If that fails, copies are only slower."""
    if (address := data.data_ptr()) not in _tried:
        _tried.add(address)
        cuda_memory.register(address, data.nbytes, device)
        weakref.finalize(data, _unpin, address).atexit = False


def _unpin(address: int) -> None:
    _tried.discard(address)
    cuda_memory.unregister(address)


def _queue(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking=True)
