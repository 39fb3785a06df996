"""Answers each line of its input in a fork, so that all tests pay once for importing the launchers."""

import json
import os
import sys

import reconvene.translation.accelerate
import reconvene.translation.deepspeed  # noqa: F401
from reconvene.ipc import framing
from reconvene.translation import child
from reconvene.translation.protocol import Translate

for line in sys.stdin:
    request, folder, variables, change = json.loads(line)
    if not (pid := os.fork()):
        os.chdir(folder)
        os.environ.update(variables)
        exec(change, {})
        reply = child.answer(framing.decode(request.encode(), Translate))
        print("reply", framing.encode(reply).decode(), flush=True)
        os._exit(0)
    os.waitpid(pid, 0)
    print("done", flush=True)
