"""What passes between a driver and an outpost.

The outpost reads lines of JSON on its standard input: its mission, then signals, heartbeats and the orders to
retire or to kill itself. It writes its own news among the workers' standard error, as lines of JSON behind a
mark that only the two of them know.
"""

import enum
import json
from dataclasses import dataclass, field
from typing import Any

HEARTBEAT = 5.0
# A driver whose machine has lost power closes no connection.
SILENCE = 120.0


class Progress(enum.IntEnum):
    DIALLING = 0
    STARTED = 1
    JOINED = 2
    HOLDS_STATE = 3
    SAVING = 4
    """Its workers are saving their last commit, which may take longer than their grace."""


@dataclass(frozen=True)
class RemoteSpec:
    argv: list[str]
    """Of `reconvene run`."""
    variables: dict[str, str]
    folder: str
    token: str
    job_id: str
    nnodes: tuple[int, int]
    policy: dict[str, Any] = field(default_factory=dict)
    timeouts: dict[str, float] = field(default_factory=dict)
    """Of these two, the fields that no flag sets."""
    horovod: bool = False
    interfaces: list[str] = field(default_factory=list)
    """The first that the host has is used."""
    mailbox: dict[str, str] | None = None
    """Files for the workers, in base 64. Those that they add are sent back."""
    port: int = 0
    """Of the driver's directory. 0 if the user gave an endpoint, or the job has one node."""
    driver: str = ""
    """Its address, if the ssh connection is not to tell."""
    drivers_name: str = ""
    host: str = ""
    slots: int | None = None
    first_local_rank: int = 0
    order: int = 0
    mark: str = ""


def encode(message: dict[str, Any]) -> bytes:
    return f"{json.dumps(message)}\n".encode()
