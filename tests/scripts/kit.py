"""For the tests' worker scripts."""

import json
import os
import time


def record(**values):
    """One write, so that the line is whole under any launcher."""
    os.write(1, (json.dumps({"RANK": os.environ["RANK"], "pid": os.getpid(), **values}) + "\n").encode())


def rank():
    return int(os.environ["RANK"])


def restarts():
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def touch(name):
    open(name, "w").close()


def wait_for(*names):
    while not all(map(os.path.exists, names)):
        time.sleep(0.02)


def meet(name):
    """A barrier that needs no torch."""
    touch(f"{name}.{rank()}")
    wait_for(*(f"{name}.{other}" for other in range(int(os.environ["WORLD_SIZE"]))))
