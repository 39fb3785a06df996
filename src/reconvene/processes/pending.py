"""Notes the exception with which a script enters torch's clean-up calls.

In `finally`, `destroy_process_group` fails the peers and `barrier` hangs them, both before Python shows why.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from reconvene.processes import slate


def watch(own: slate.Slate) -> None:
    package = sys.modules.get("torch.distributed")
    for name, is_over_on_return in (("barrier", True), ("destroy_process_group", False)):
        if function := getattr(package, name, None):
            noting = _noting(own, function, is_over_on_return)
            for home in (package, sys.modules[function.__module__]):  # Pickle looks for it in the second.
                setattr(home, name, noting)


def _noting(own: slate.Slate, function: Callable[..., Any], is_over_on_return: bool) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if not isinstance(error := sys.exception(), Exception):
            return function(*arguments, **keywords)
        own.note(slate.PENDING_AT, error)
        result = function(*arguments, **keywords)
        if is_over_on_return:
            own.note(slate.PENDING_AT, None)
        return result

    return call
