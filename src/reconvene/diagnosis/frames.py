"""Tells from the files of a worker's frames whose code it runs, and whether it waits for its peers."""

import os
import sysconfig

import reconvene
from reconvene._compat.torch import frames as torch_frames

_OUR_COLLECTIVES = (
    "reconvene/_compat/torch/collectives.py",
    "reconvene/horovod/core/groups.py",
    "reconvene/recovery/waits.py",
)
_OUR_OTHER_WAITS = ("reconvene/horovod/torch/handles.py", "reconvene/horovod/core/engine.py")
COLLECTIVES = (*torch_frames.COLLECTIVES, *_OUR_COLLECTIVES)
_WAITS = (*COLLECTIVES, *torch_frames.OTHER_WAITS, *_OUR_OTHER_WAITS)
_LIBRARIES = ("<frozen", os.path.join(sysconfig.get_path("stdlib"), ""), reconvene.__path__[0] + "/")
_LOCKS = ("/threading.py", "/concurrent/futures/_base.py", "/queue.py")


def is_library(file: str) -> bool:
    """Tells whether a file is not the user's own."""
    return "-packages/" in file or file.startswith(_LIBRARIES)


def waits_for_peers(files: list[str]) -> bool:
    """Tells whether a stack, given by its files with the innermost first, waits for other ranks."""
    torch_frames.probe()
    return next((file for file in files if not file.endswith(_LOCKS)), "").endswith(_WAITS)
