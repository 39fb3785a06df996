import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from reconvene.cli import translated
from reconvene.errors import UsageError
from reconvene.ipc import framing
from reconvene.translation.protocol import NotTranslated, TranslationReply
from tests.support import SCRIPTS


@pytest.fixture(autouse=True)
def files(tmp_path, launch):
    """Puts the configuration files into the working folder, and the user's own out of reach."""
    shutil.copytree(Path(__file__).with_name("files"), tmp_path, dirs_exist_ok=True)
    launch.env |= {"HF_HOME": str(tmp_path / "hf"), "HOME": str(tmp_path / "home")}


@pytest.fixture(scope="session")
def translator(tmp_path_factory):
    home = str(tmp_path_factory.mktemp("home"))
    env = {"PATH": os.environ["PATH"], "HOME": home}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, SCRIPTS / "translator.py"], env=env, **pipes) as process:
        yield process


@pytest.fixture
def translate(translator, tmp_path):
    """Returns a line's translation, with the options of `run` in `options`. `change` alters the launcher."""

    def ask(line, env=None, change=""):
        command = "deepspeed" if line.startswith("deepspeed") else "accelerate launch"
        request = translated.request(command, shlex.split(line.removeprefix(command)))
        order = [framing.encode(request).decode(), str(tmp_path), env or {}, change]
        print(json.dumps(order), file=translator.stdin, flush=True)
        lines = []
        while (text := translator.stdout.readline()) not in ("done\n", ""):
            lines.append(text)
        reply = framing.decode(lines[-1].removeprefix("reply ").encode(), TranslationReply)
        if isinstance(reply, NotTranslated):
            raise UsageError(reply.text)
        reply.options = translated.options_of(command, reply, env or {})
        return reply

    return ask
