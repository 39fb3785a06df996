"""Strikes calls into the storage in turn, while one process resumes, saves and prunes.

Those are all that change something, and some of the others, which the seed chooses.

Usage: storage_faults.py local|objects kills|errors SEED. Prints one record for each trial.
"""

import errno
import gc
import itertools
import json
import os
import random
import shutil
import sys
import threading
from pathlib import Path

import fsspec
import torch.utils.serialization.config  # Before the forks, as each would load it.
from fsspec.implementations.local import LocalFileSystem

import reconvene as rc
import reconvene.recovery.api
from reconvene.recovery.checkpoint import catalog, last_save, storage  # noqa: F401  Loaded before the forks.

KIND, STRIKES, SEED = sys.argv[1], sys.argv[2], int(sys.argv[3])
ERRORS = ("error", "error after the call has worked", "errors from here on")
CODES = (errno.EIO, errno.ESTALE, errno.ENOSPC, errno.ECONNRESET)
FOLDER = Path("saved").absolute()
URL = str(FOLDER) if KIND == "local" else f"objects://{FOLDER}"
storage.FIRST_PAUSE = 0.001
os.fsync = lambda _: None  # A kill loses nothing that the kernel has, and there are thousands of these.


class Objects(LocalFileSystem):
    """Has no rename, and takes the paths of the code that are for object stores."""

    protocol = "objects"

    @classmethod
    def _strip_protocol(cls, path):
        return str(path).removeprefix("objects://")

    def mv(self, *_, **__):
        raise AssertionError("renamed")


fsspec.register_implementation("objects", Objects)


def train(steps):
    rc.init()
    state = rc.State(steps=0, weights=torch.zeros(100, dtype=torch.float64))
    state.checkpoint_to(URL, every_commits=2, keep=2, timeout=timeout)

    @rc.elastic
    def loop(state):
        Path("entered").write_text(str(state.steps))
        while state.steps < steps:
            state.steps += 1
            state.weights = state.weights / 3 + state.steps
            state.commit()

    loop(state)
    Path("weights").write_text(repr(state.weights.sum().item()))


def strike(target, fault, code):
    calls, real = itertools.count(1), storage.Storage._call_once

    def call_once(self, doing, work, give_up):
        number = 0 if threading.current_thread().name == "reconvene-lease" else next(calls)
        if number and not target:
            with open("calls", "a") as file:
                print(doing, file=file)
        if not target or not (number == target or (number > target and fault == "errors from here on")):
            return real(self, doing, work, give_up)
        Path("struck").write_text(doing)
        if fault == "kill":
            os.kill(os.getpid(), 9)

        def failing():
            if fault == "error after the call has worked":
                work()
            raise OSError(code, os.strerror(code))

        return real(self, doing, failing, give_up)

    storage.Storage._call_once = call_once


def in_child(steps, *fault):
    """Returns "ok", "killed", or the error."""
    Path("error").write_text("killed")
    if not (pid := os.fork()):
        try:
            if fault:
                strike(*fault)
            train(steps)
            Path("error").write_text("ok")
        except BaseException as error:
            Path("error").write_text(f"{type(error).__name__}: {error}")
        os._exit(0)
    os.waitpid(pid, 0)
    return Path("error").read_text()


def published():
    """The highest commit that has a manifest."""
    return max(
        int(catalog.DIRECTORY.match(path.parent.name)[1])
        for path in FOLDER.glob("*/reconvene.json")
        if path.stat().st_size
    )


gc.freeze()  # Or each child would copy the heap.
timeout = 60
assert in_child(6) == "ok"
expected = Path("weights").read_text()
shutil.rmtree(FOLDER)
assert in_child(3) == "ok"
shutil.copytree(FOLDER, "start")
dice = random.Random(SEED)
assert in_child(6, 0, "", 0) == "ok"
# A kill at a call that only looks leaves the folder as one at the next change does.
share_of_looks = 0.05 if STRIKES == "kills" else 0.25
kinds = set()
for target, call in enumerate(Path("calls").read_text().splitlines(), 1):
    if (kind := call.split()[0]) in kinds & {
        "listing",
        "reading",
        "looking",
    } and dice.random() > share_of_looks:
        continue
    kinds.add(kind)
    fault = "kill" if STRIKES == "kills" else dice.choice(ERRORS)
    shutil.rmtree(FOLDER)
    shutil.copytree("start", FOLDER)
    Path("struck").write_text("")
    timeout = 0.2 if fault == "errors from here on" else 60
    outcome = in_child(6, target, fault, dice.choice(CODES))
    if not (doing := Path("struck").read_text()) and outcome == "ok":
        continue
    newest, timeout = published(), 60
    is_right = outcome != "ok" or (Path("weights").read_text() == expected and newest == 6)
    for path in FOLDER.glob(".lease/*.json"):  # A lease that was cut short names no process, so it runs out.
        os.utime(path, (0, 0))
    again = in_child(6)
    is_right &= again == "ok" and Path("weights").read_text() == expected
    resumed, damaged = int(Path("entered").read_text()), len(list(FOLDER.glob("*damaged*")))
    record = {"fault": fault, "doing": doing, "outcome": outcome, "is_right": is_right}
    print(json.dumps(record | {"newest": newest, "resumed": resumed, "damaged": damaged}), flush=True)
