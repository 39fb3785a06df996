"""Makes `Work.wait` show on the stack. Nothing else tells that a script is blocked on `isend` or `irecv`."""

import functools
from typing import Any

import torch.distributed as dist


def show_waits() -> None:
    real = dist.Work.wait

    @functools.wraps(real)
    def wait(self: dist.Work, *arguments: Any, **keywords: Any) -> bool:
        return real(self, *arguments, **keywords)

    dist.Work.wait = wait  # type: ignore[method-assign]
