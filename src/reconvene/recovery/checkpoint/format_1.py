"""Converts the outline of a checkpoint of format 1 to that of the later formats.

Format 1 pickles its outline, and its treespecs name our modules. Only this file knows those names.
"""

import io
import pickle
import pickletools
from typing import Any

# Each name, and the persistent id under which `flat_values.unflatten` finds the same thing.
_NAMES = {
    ("reconvene.recovery.records", "tensor_at"): "tensor",
    ("reconvene.recovery.process_sets", "same_host"): "same host",
    ("reconvene.recovery.process_sets", "ProcessSet"): "ProcessSet",
    ("reconvene.recovery.members", "Member"): "Member",
}
_MEMO_READS = ("BINGET", "LONG_BINGET")


class _PlainUnpickler(pickle.Unpickler):
    """Loads strings, bytes and plain containers, which is all that an outline has."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"its pickle uses {module}.{name}")


def outline(data: bytes | bytearray) -> dict[str, Any]:
    """Returns the fields of a `layout.Outline`. Raises UnpicklingError if the pickle names any global."""
    values = {
        name: {
            "skeleton": _without_our_names(treespec),
            "keys": [key for key, _ in places],
            "devices": [device for _, device in places],
        }
        for name, (treespec, places) in _PlainUnpickler(io.BytesIO(data)).load().items()
    }
    return {"values": values}


def _without_our_names(treespec: bytes) -> bytes:
    """Rewrites a pickle's opcodes, so that it need not be run. Frames are optional, and are left out."""
    opcodes = list(pickletools.genops(treespec))
    ends = [start for _, _, start in opcodes[1:]] + [len(treespec)]
    pushed: list[object] = [None]
    memo: list[object] = []
    rewritten = bytearray()
    for (opcode, argument, start), end in zip(opcodes, ends, strict=True):
        if opcode.name == "FRAME":
            continue
        if opcode.name == "STACK_GLOBAL" and (name := _NAMES.get((str(pushed[-2]), str(pushed[-1])))):
            rewritten += pickle.POP * 2 + pickle.PERSID + name.encode() + b"\n"
        else:
            rewritten += treespec[start:end]
        if opcode.name == "MEMOIZE":
            memo.append(pushed[-1])
        else:
            pushed.append(memo[argument] if opcode.name in _MEMO_READS else argument)  # type: ignore[index]
    return bytes(rewritten)
