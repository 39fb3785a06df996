"""The files in which `horovod.run` sends its function to the workers, and gets their results."""

import os
import pickle
import shutil
import sys
from pathlib import Path
from typing import Any, BinaryIO

from reconvene.ipc.commands import TRANSFER_VARIABLE
from reconvene.launching import serialization
from reconvene.launching.payload import Work, pack_work


def write_call(work: Work, folder: Path) -> None:
    """Writes the work and the caller's import path. Raises TypeError for a part that cannot be pickled."""
    (folder / "path").write_bytes(pickle.dumps(sys.path))
    _write(pack_work(work, serialization.Contents()), folder / "call")


def answer_call() -> None:
    """Runs the work in a worker, and writes its result."""
    folder = Path(os.environ[TRANSFER_VARIABLE])
    sys.path[:0] = pickle.loads((folder / "path").read_bytes())
    work, _ = _read(folder / "call", in_rank=True)
    result = serialization.pack(work.run())
    # Only now is the rank known, as an elastic job may have changed it.
    _write(result, folder / f"result.{os.environ['HOROVOD_RANK']}")


def read_results(folder: Path, limit: int | None) -> list[Any]:
    """Returns the results by rank, or only those of the first ranks."""
    paths = sorted(folder.glob("result.*"), key=lambda path: int(path.suffix[1:]))
    return [_read(path) for path in paths[:limit]]


def _write(packed: BinaryIO, path: Path) -> None:
    """Copies a packed file and closes it. It goes piece by piece, as it may hold a whole model."""
    with packed, path.open("wb") as file:
        packed.seek(0)
        shutil.copyfileobj(packed, file)


def _read(path: Path, *, in_rank: bool = False) -> Any:
    with path.open("rb") as file:
        return serialization.unpack(file, in_rank=in_rank)
