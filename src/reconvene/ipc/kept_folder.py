"""The private folder with a socket for each kept fork server, which ends if its socket is removed."""

import os
import socket
import stat
import tempfile

from reconvene import log


class UnsafeFolder(OSError):
    """Someone else could reach the folder, or put a socket there."""


def path() -> str:
    """Returns where the folder is. Hosts may share the temporary folder, but no socket in it."""
    parent = os.environ.get("XDG_RUNTIME_DIR", "")
    if not _is_own(parent):  # Under `su` and Slurm it names another user's, or one that is not there.
        parent = tempfile.gettempdir()
    return os.path.join(parent, f"reconvene-warm-{os.geteuid()}-{socket.gethostname()}")


def open_folder(*, make: bool) -> int:
    """Returns a descriptor of the folder. Raises OSError if it is missing, or not this user's alone."""
    folder = path()
    if make:
        with log.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
    _check(folder, os.lstat(folder))
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        _check(folder, os.fstat(descriptor))  # It may have been replaced meanwhile.
    except UnsafeFolder:
        os.close(descriptor)
        raise
    return descriptor


def address(folder: int, name: str) -> str:
    """Returns a path to a socket that stays in the folder which was checked, and is short enough for one."""
    return f"/proc/self/fd/{folder}/{name}"


def _check(folder: str, status: os.stat_result) -> None:
    if not stat.S_ISDIR(status.st_mode):
        raise UnsafeFolder(f"{folder} is not a directory")
    if status.st_uid != os.geteuid():
        raise UnsafeFolder(f"another user owns {folder}")
    if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise UnsafeFolder(f"other users have access to {folder}")


def _is_own(folder: str) -> bool:
    with log.suppress(OSError):
        return os.path.isabs(folder) and os.stat(folder).st_uid == os.geteuid()
    return False
