"""Where torch builds its backends, and how Gloo's sockets look.

No name shows whether this still holds. So `GlooSockets.can_abort` checks that sockets have been found.
"""

import datetime
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from torch.distributed import distributed_c10d

from reconvene._compat import require

LAZY_INIT_VARIABLE = "TORCH_GLOO_LAZY_INIT"
# The kernel rounds a socket's timeout to its ticks.
_TICK = 0.011

# It is given the real constructor's call, and the timeout of a backend that is Gloo's.
Builder = Callable[[Callable[[], Any], datetime.timedelta | None], Any]


def intercept_backends(builder: Builder) -> None:
    """Has the builder make each backend that waits for its peers as it is built, in the whole process."""
    require(distributed_c10d, "ProcessGroupGloo", feature="recovery")
    os.environ[LAZY_INIT_VARIABLE] = "0"  # Gloo's sockets must exist once it has been built.
    # From torch 2.15 the last two serve "nccl".
    for name in ("ProcessGroupGloo", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy"):
        if real := getattr(distributed_c10d, name, None):
            setattr(distributed_c10d, name, _proxy(name, real, builder))


def has_gloos_marks(is_inheritable: bool, receive_timeout: float, timeout: datetime.timedelta) -> bool:
    """Tells whether a socket looks like one of a Gloo backend that has this timeout."""
    return is_inheritable and abs(receive_timeout - timeout.total_seconds()) < _TICK


def introduction(rank: int) -> bytes:
    """Returns what a rank sends first when it calls another's listening socket."""
    return rank.to_bytes(8, sys.byteorder)


def _proxy(class_name: str, real: type, builder: Builder) -> type:
    class Proxy(type):
        """The type of a class that passes for the real one, but is built through the builder."""

        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            build = functools.partial(real, *arguments, **keywords)
            if class_name != "ProcessGroupGloo":
                return builder(build, None)
            return build() if keywords.get("timeout") is None else builder(build, keywords["timeout"])

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

        def __getattr__(cls, name: str) -> Any:
            return getattr(real, name)

    return Proxy(class_name, (), {})
