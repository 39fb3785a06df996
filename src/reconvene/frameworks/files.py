"""Tells whether a checkpoint that a framework was writing is all there."""

import json
import os
import posixpath
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from reconvene import log
from reconvene.console import say
from reconvene.recovery.checkpoint import location
from reconvene.recovery.checkpoint.storage import Storage
from reconvene.recovery.checkpoint.streams import Download

_LENGTH = struct.Struct("<Q")
MAX_HEADER = 100_000_000
TIMEOUT = 60.0


def open_folder(folder: str | os.PathLike[str]) -> Storage:
    """Opens a path or a URL. A call that fails is repeated, and then raises: it shows no damage."""
    storage = Storage.open(location.resolve(folder))
    return replace(storage, timeout=TIMEOUT, retries=True, on_trouble=lambda text: say(f"{storage}: {text}"))


def path_of(folder: str | os.PathLike[str], storage: Storage, name: str) -> str:
    """Returns a checkpoint's path or URL. That of a plain folder begins as the folder was given."""
    return str(Path(folder, name)) if os.path.abspath(folder) == storage.url else f"{storage.url}/{name}"


def pass_over(storage: Storage, name: str, problem: str) -> None:
    """Says that a checkpoint is not resumed from, once on each node."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        say(f"skipping {storage}/{name}, as {problem}")


def find_damage(storage: Storage, directory: str) -> str | None:
    """Returns words that name the first file in or below a directory that is not whole, if there is one."""
    for name, size in _walk(storage, directory):
        if not is_whole(storage, name, size):
            return f"{posixpath.relpath(name, directory)} is not whole"
    return None


def _walk(storage: Storage, directory: str) -> Iterator[tuple[str, int]]:
    listing = storage.list(directory)
    yield from ((f"{directory}/{name}", size) for name, size in listing.sizes.items())
    for name in listing.directories:
        yield from _walk(storage, f"{directory}/{name}")


def is_whole(storage: Storage, name: str, size: int) -> bool:
    """Tells whether a file is complete. One of a kind that we cannot judge counts as such."""
    file = Download(storage, name, size)
    try:
        result = _is_whole(file, posixpath.splitext(name)[1], size)
    except (ValueError, KeyError, struct.error, FileNotFoundError) as error:
        log.swallowed(error)
        return False
    if file.error:  # zipfile takes a failure to read for a bad file.
        raise file.error
    return result


def _is_whole(file: Download, suffix: str, size: int) -> bool:
    match suffix:
        case ".ckpt" | ".pt" | ".pth" | ".bin":
            # `torch.save` writes a zip file, whose index comes last.
            start = file.read(2)
            return zipfile.is_zipfile(file) if start == b"PK" else start[:1] == b"\x80"
        case ".safetensors":
            (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
            header = json.loads(file.read(min(length, MAX_HEADER)))
            ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
            return bool(size == _LENGTH.size + length + max(ends, default=0))
        case ".json":
            json.loads(file.read(size))
    return True
