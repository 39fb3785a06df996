"""Writes rank 0's operations as a trace that Chrome and Perfetto open."""

import json
import threading
import time
from typing import TextIO

from reconvene.horovod.core.negotiation import Key

_lock = threading.Lock()
_file: TextIO | None = None


def start(path: str) -> None:
    """Opens a new trace, and ends any that is open."""
    global _file
    stop()
    file = open(path, "w")  # noqa: SIM115
    file.write("[\n")
    _file = file


def record(key: Key, submitted: float, matched: float) -> None:
    """Adds an operation that has just ended to the trace, if one is open."""
    if _file is None:
        return
    spans = ((f"NEGOTIATE_{key.kind.name}", submitted, matched), (key.kind.name, matched, time.time()))
    with _lock:
        if _file is None:
            return
        for name, began, ended in spans:
            event = {"name": name, "ph": "X", "pid": 0, "tid": key.name or key.kind}
            _file.write(json.dumps({**event, "ts": 1e6 * began, "dur": 1e6 * (ended - began)}) + ",\n")


def stop() -> None:
    """Completes and closes the trace, if one is open."""
    global _file
    with _lock:
        file, _file = _file, None
    if file:
        with file:
            file.write('{"name": "end", "ph": "i", "pid": 0, "ts": %f}]\n' % (1e6 * time.time()))
