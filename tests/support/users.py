"""Users that a test makes: each is a uid that no account has, with a home of its own."""

import itertools
import os
import tempfile
from pathlib import Path

from tests.support import need, unavailable


class User:
    def __init__(self, uid, home):
        self.uid, self.home = uid, home
        self.key = home / ".local/state/reconvene/key"
        home.mkdir(0o700)
        os.chown(home, uid, uid)
        # A launcher's prefix.
        self.prefix = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", "env", f"-C{home}"]
        self.prefix += ["-uXDG_STATE_HOME", f"HOME={home}", f"TMPDIR={home}"]


class Users:
    def __init__(self):
        need("setpriv")
        if os.geteuid():
            unavailable("only root can be other users")
        self._temporary = tempfile.TemporaryDirectory(prefix="users")
        # Everyone can read it, unlike pytest's own.
        self.folder = Path(self._temporary.name)
        self.folder.chmod(0o755)
        self._numbers = itertools.count(1)

    def add(self, uid=None):
        """With the uid of an earlier one, it is that user on a host with another home."""
        number = next(self._numbers)
        return User(uid or 61_000 + number, self.folder / f"home{number}")

    def close(self):
        self._temporary.cleanup()
