"""Starts the child and waits for its reply. The launchers import torch, which an agent never does."""

import importlib.util
import subprocess
import sys
import tempfile

from reconvene.errors import LauncherError, UsageError
from reconvene.ipc import framing
from reconvene.ipc.commands import python_command
from reconvene.translation import child
from reconvene.translation.protocol import HelpShown, NotTranslated, Translate, Translation, TranslationReply

DEADLINE = 600.0


def translate(request: Translate) -> Translation | None:
    """Returns what the launcher would start, or None if it has only shown its help."""
    name = request.launcher
    if not importlib.util.find_spec(name):
        raise UsageError(f"{sys.executable} has no {name}; install reconvene and {name} side by side")
    with tempfile.TemporaryFile() as file:
        command = python_command(child.main, file.fileno())
        try:
            ended = subprocess.run(
                command, input=framing.encode(request), pass_fds=[file.fileno()], timeout=DEADLINE
            )
        except subprocess.TimeoutExpired:
            raise LauncherError(f"{name} did not load and read its settings within {DEADLINE:g} s") from None
        if ended.returncode:
            raise LauncherError(f"{name} ended with code {ended.returncode} as it read its settings")
        file.seek(0)
        reply: TranslationReply = framing.decode(file.read(), TranslationReply)
    if isinstance(reply, NotTranslated):
        raise UsageError(reply.text)
    return None if isinstance(reply, HelpShown) else reply
