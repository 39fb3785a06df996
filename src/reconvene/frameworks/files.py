"""Whether a file that a framework was writing is all there."""

import json
import struct
import zipfile
from pathlib import Path

_LENGTH = struct.Struct("<Q")
MAX_HEADER = 100_000_000


def is_whole(path: Path) -> bool:
    """True of a kind that we cannot judge."""
    try:
        match path.suffix:
            case ".ckpt" | ".pt" | ".pth" | ".bin":
                return _is_whole_pickle(path)
            case ".safetensors":
                return _is_whole_safetensors(path)
            case ".json":
                json.loads(path.read_bytes())
    except (OSError, ValueError, KeyError, struct.error):
        return False
    return True


def _is_whole_pickle(path: Path) -> bool:
    """`torch.save` writes a zip file, whose index comes last."""
    with path.open("rb") as file:
        start = file.read(2)
    return zipfile.is_zipfile(path) if start == b"PK" else start[:1] == b"\x80"


def _is_whole_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
        header = json.loads(file.read(min(length, MAX_HEADER)))
    ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
    return bool(path.stat().st_size == _LENGTH.size + length + max(ends, default=0))
