"""The files in which `horovod.run` sends its function to the workers, and gets their results."""

import os
import pickle
import sys
from pathlib import Path
from typing import Any

from reconvene.ipc.commands import TRANSFER_VARIABLE
from reconvene.launching import serialization
from reconvene.launching.payload import Work, pack_work


def write_call(work: Work, folder: Path) -> None:
    """Writes the work and the caller's import path. Raises TypeError for a part that cannot be pickled."""
    (folder / "path").write_bytes(pickle.dumps(sys.path))
    with pack_work(work, serialization.Contents()) as packed:
        (folder / "call").write_bytes(serialization.as_bytes(packed))


def answer_call() -> None:
    """Runs the work in a worker, and writes its result."""
    folder = Path(os.environ[TRANSFER_VARIABLE])
    sys.path[:0] = pickle.loads((folder / "path").read_bytes())
    work, _ = serialization.unpack_bytes((folder / "call").read_bytes(), in_rank=True)
    with serialization.pack(work.run()) as packed:
        # Only now is the rank known, as an elastic job may have changed it.
        (folder / f"result.{os.environ['HOROVOD_RANK']}").write_bytes(serialization.as_bytes(packed))


def read_results(folder: Path, limit: int | None) -> list[Any]:
    """Returns the results by rank, or only those of the first ranks."""
    paths = sorted(folder.glob("result.*"), key=lambda path: int(path.suffix[1:]))
    return [serialization.unpack_bytes(path.read_bytes()) for path in paths[:limit]]
