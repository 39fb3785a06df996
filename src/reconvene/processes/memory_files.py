"""Files that have no path, and are gone when their last descriptor is closed."""

import ctypes
import os
import tempfile

_MFD_CLOEXEC = 1
# conda-forge's Python is built for a C library so old that it lacks `os.memfd_create`.
_memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)


def create(name: str) -> int:
    """Returns the descriptor of a new file, whose link in /proc contains the name.

    The file is in memory if the system has such files, and otherwise in the temporary folder.
    """
    descriptor: int = _memfd_create(name.encode(), _MFD_CLOEXEC) if _memfd_create else -1
    if descriptor < 0:
        descriptor, path = tempfile.mkstemp(prefix=name)
        os.unlink(path)
    return descriptor
