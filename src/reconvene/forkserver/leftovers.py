"""What a job's processes leave behind when they are killed, and which processes clean up after others."""

import os
from collections.abc import Iterable
from pathlib import Path

import psutil

from reconvene import log
from reconvene._compat import linux

# The kernel keeps 15 characters of a name.
_SHM_MANAGER = "torch_shm_manager"[:15]
# That of multiprocessing, and its copies in loky and multiprocess.
_RESOURCE_TRACKER = ".resource_tracker import main"
_SOCKET_FOLDER_PREFIX = "pymp-"


def is_shm_manager(process: psutil.Process) -> bool:
    """Tells whether this is torch's cleaner, which removes shared tensors 2 s after their last user ends."""
    with log.suppress(psutil.Error):
        return process.name().startswith(_SHM_MANAGER)
    return False


def is_cleaner(process: psutil.Process) -> bool:
    """Tells whether a process waits for others to end, removes their shared memory, and then ends too."""
    with log.suppress(psutil.Error):
        return is_shm_manager(process) or any(_RESOURCE_TRACKER in word for word in process.cmdline()[1:])
    return False


def multiprocessing_sockets(processes: Iterable[psutil.Process]) -> set[Path]:
    """Returns the sockets on which these processes listen in multiprocessing's temporary folders.

    Each DataLoader worker has one, which only an orderly exit removes.
    """
    named = linux.unix_socket_paths()
    wanted = {
        link: path for link, path in named.items() if path.parent.name.startswith(_SOCKET_FOLDER_PREFIX)
    }
    if not wanted:
        return set()
    return {wanted[link] for process in processes for link in linux.open_files(process.pid) if link in wanted}


def remove_sockets(paths: Iterable[Path]) -> None:
    """Removes the sockets of processes that have ended, and each folder that is then empty."""
    for path in paths:
        with log.suppress(OSError):
            path.unlink()
            os.rmdir(path.parent)
