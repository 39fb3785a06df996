"""The key file in the user's home, which nodes with a shared home have in common."""

import os
import secrets
import stat
from pathlib import Path

from reconvene import log
from reconvene.diagnosis.event_log import state_directory

NAME = "key"
MIN_SIZE, MAX_SIZE = 32, 4096


def home_key(warnings: list[str]) -> bytes:
    """Returns the file's key, which it makes on first use. It is empty if there is none to trust."""
    path = state_directory() / NAME
    if not path.is_absolute():  # This user has no home.
        return b""
    if not os.path.lexists(path):
        with log.suppress(OSError):  # Many containers have no home to write to.
            _make(path)
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        if not os.path.lexists(path):
            return b""
        problem = "it is a link" if path.is_symlink() else f"it cannot be read ({error.strerror})"
    else:
        try:
            problem = _problem_with(os.fstat(descriptor))
            key = b"" if problem else os.read(descriptor, MAX_SIZE).strip()
        except OSError as error:
            key, problem = b"", f"it cannot be read ({error.strerror})"
        finally:
            os.close(descriptor)
        if len(key) >= MIN_SIZE:
            return key
    warnings.append(
        f"not using the key {path}, as {problem or 'it is too short'}; delete it to get a new one"
    )
    return b""


def _problem_with(status: os.stat_result) -> str:
    if not stat.S_ISREG(status.st_mode):
        return "it is not a file"
    if status.st_uid != os.geteuid():
        return "another user owns it"
    return "other users have access to it" if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO) else ""


def _make(path: Path) -> None:
    """Puts a whole new key in place, unless another node is first. A hard link does that on NFS too."""
    nearest = next(folder for folder in path.parents if folder.exists()).stat()
    # Under sudo, or in a container, the home may be another user's, who could not use or replace our file.
    if nearest.st_uid not in (os.geteuid(), 0):
        return
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    draft = path.with_name(f"{NAME}.{secrets.token_hex(8)}")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "w") as file:
            if _problem_with(os.fstat(descriptor)):  # This file system keeps no owners or modes.
                return
            print(secrets.token_hex(32), file=file, flush=True)
            os.fsync(descriptor)
        os.link(draft, path)
    finally:
        draft.unlink()
