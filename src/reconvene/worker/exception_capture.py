"""Notes the exception with which a script enters torch's clean-up calls.

In `finally`, `destroy_process_group` fails the peers and `barrier` hangs them, both before Python shows why.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from reconvene._compat.torch.wrapping import wrap
from reconvene.ipc import status_file


def watch(own: status_file.StatusFile) -> None:
    wrap("barrier", functools.partial(_noting, own, is_over_on_return=True))
    wrap("destroy_process_group", functools.partial(_noting, own, is_over_on_return=False))


def _noting(
    own: status_file.StatusFile, function: Callable[..., Any], is_over_on_return: bool
) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if not isinstance(error := sys.exception(), Exception):
            return function(*arguments, **keywords)
        own.note(status_file.PENDING_AT, error)
        result = function(*arguments, **keywords)
        if is_over_on_return:
            own.note(status_file.PENDING_AT, None)
        return result

    return call
