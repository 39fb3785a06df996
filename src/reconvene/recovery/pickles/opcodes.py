"""Reads a pickle's opcodes exactly as the unpickler will, and refuses what the two could read differently."""

import io
import pickletools
from collections.abc import Iterator
from typing import Any

from reconvene.text import printable

# Earlier protocols are text, and have their names translated.
OLDEST_PROTOCOL = 3


class MalformedPickle(Exception):
    """No pickler writes such a pickle. The text can follow "as"."""


def read(file: io.BytesIO, oldest_protocol: int = OLDEST_PROTOCOL) -> Iterator[tuple[str, Any]]:
    """Yields each opcode's name and argument, up to the pickle's end. It leaves out protocol and frames."""
    data, first, frame_end = file.getvalue(), file.tell(), 0
    try:
        for opcode, argument, start in pickletools.genops(file):
            name, end = opcode.name, file.tell()
            assert start is not None
            # The unpickler drops the rest of a frame if an opcode reaches beyond it.
            if start < frame_end and (end > frame_end or name == "FRAME"):
                raise MalformedPickle("an opcode of its pickle reaches beyond its frame")
            if start == first or name == "PROTO":
                if not (start == first and name == "PROTO" and argument >= oldest_protocol):  # type: ignore[operator]
                    raise MalformedPickle("its pickle has an outdated protocol")
            elif name == "FRAME":
                frame_end = end + argument  # type: ignore[operator]
            elif name in ("GLOBAL", "PERSID"):  # pickletools takes backslashes in these for escapes.
                yield name, data[start + 1 : end - 1].decode().split("\n")
            else:
                yield name, argument
    except ValueError as error:
        raise MalformedPickle(f"its pickle cannot be read ({printable(str(error))})") from None
