"""What runs in the agent's descendants: the keeper, the incubator and the store."""

import os
import sys
from collections.abc import Iterable

import reconvene

# A folder whose files have come from the launching machine, and whose new files go back there.
MAILBOX_VARIABLE = "RECONVENE_MAILBOX"


def python_calling(module: str, call: str) -> list[str]:
    """A command that runs our own code wherever the agent found it, and none from the working folder."""
    root = os.path.dirname(reconvene.__path__[0])
    return [
        sys.executable,
        "-P",
        "-c",
        f"import sys; sys.path.append({root!r}); import {module} as m; m.{call}",
    ]


def with_local_rank(arguments: Iterable[str], local_rank: int) -> list[str]:
    return [argument.replace("${local_rank}", str(local_rank)) for argument in arguments]
