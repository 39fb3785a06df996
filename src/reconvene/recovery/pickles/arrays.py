"""Checks the parts of NumPy's and torch's pickles that those libraries take on trust."""

import importlib
import io
import math
import re
from typing import Any

from reconvene import log
from reconvene._compat.pickled_names import STORAGE_TYPE
from reconvene.recovery.pickles import opcodes

# A storage's file has a magic number, a version, the platform, the storage and its key, and then raw bytes.
_PICKLES_OF_A_STORAGE = 5
_PASSIVE_OPCODES = frozenset(
    each
    for group in (
        "BININT BININT1 BININT2 LONG1 BINUNICODE NONE NEWTRUE NEWFALSE BINPUT BINGET BINPERSID STOP",
        "MARK TUPLE EMPTY_DICT SETITEMS EMPTY_LIST APPEND",
    )
    for each in group.split()
)
_HOLDS_OBJECTS = 0b111111  # The flags of a dtype that say how its items' references are to be treated.


def is_plain_storage(data: object) -> bool:
    """Tells whether bytes that torch will unpickle without any restriction hold nothing but a storage."""
    if type(data) is not bytes:
        return False
    file = io.BytesIO(data)
    return all(
        STORAGE_TYPE.fullmatch(".".join(argument)) if opcode == "GLOBAL" else opcode in _PASSIVE_OPCODES
        for _ in range(_PICKLES_OF_A_STORAGE)
        for opcode, argument in opcodes.read(file, oldest_protocol=2)
    )


def checked_dtype(code: str, state: tuple[Any, ...]) -> Any:
    """Returns the NumPy dtype of this code and state, or None unless NumPy's constructor agrees with them.

    With other flags or offsets, an array would take bytes from the file for the addresses of objects.
    """
    if not re.fullmatch(r"[biufcmMOSUV][0-9]*", code):
        return None
    numpy = importlib.import_module("numpy")
    with log.suppress(TypeError, ValueError, LookupError, OverflowError):
        _, _, subarray, names, fields, size, _, flags, *_ = state
        made = numpy.dtype(code)
        if (fields is not None or subarray is not None) and made.kind != "V":
            return None
        if fields is not None:
            formats, offsets = ([fields[name][column] for name in names] for column in (0, 1))
            if subarray or any(each is None for each in formats):
                return None
            made = numpy.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
            if not all(each[:2] in zip(formats, offsets, strict=True) for each in fields.values()):
                return None  # Besides the fields, it may have only their titles.
        elif subarray is not None:
            made = numpy.dtype(subarray) if subarray[0] is not None else None
        # Flag 16 asks for the interpreter's lock, and releases differ in when they set it.
        if (
            made is not None
            and size in (-1, made.itemsize)
            and not (flags ^ made.flags) & _HOLDS_OBJECTS & ~16
        ):
            return made
    return None


def fills(shape: tuple[Any, ...], count: int) -> bool:
    """Tells whether so many objects fill an array. NumPy would read beyond a shorter list."""
    return all(type(size) is int for size in shape) and math.prod(shape) == count
