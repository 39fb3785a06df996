import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from reconvene.cli import translated
from reconvene.errors import UsageError
from reconvene.ipc import framing
from reconvene.translation.protocol import NotTranslated, TranslationReply
from tests.support import SCRIPTS

PRELOADED = Path(__file__).with_name("preloaded")


@pytest.fixture(autouse=True)
def files(tmp_path, launch):
    """Puts the configuration files into the working folder, and the user's own out of reach."""
    shutil.copytree(Path(__file__).with_name("files"), tmp_path, dirs_exist_ok=True)
    launch.env |= {"HF_HOME": str(tmp_path / "hf"), "HOME": str(tmp_path / "home")}
    launch.env["PYTHONPATH"] += f":{PRELOADED}"


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Returns the variables with which a launcher's process is a fork of one that has imported them all."""
    home = tmp_path_factory.mktemp("home")
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "PYTHONPATH": str(PRELOADED)}
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address := str(home / "socket"))
        listener.listen()
        command = [sys.executable, PRELOADED / "server.py", str(listener.fileno())]
        process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, pass_fds=[listener.fileno()])
    with process:
        yield {"PYTHON_PRELOADED_AT": address}
        process.kill()


@pytest.fixture
def preloaded(server, launch):
    """Spares the launchers their imports. They then miss what those would read from or put in variables."""
    launch.env |= server


@pytest.fixture(scope="session")
def translator(server):
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(PRELOADED), **server}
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
