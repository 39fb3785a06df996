"""Imports the launchers once, and runs in a fork each command that `sitecustomize.py` sends."""

import contextlib
import ctypes
import fcntl
import json
import os
import runpy
import signal
import socket
import sys
import threading
import traceback

import reconvene.translation.accelerate
import reconvene.translation.deepspeed  # noqa: F401

FIRST_FREE = 100


def take_the_place_of(pid, folder, variables, descriptors):
    for kind in ("net", "uts", "mnt"):
        if os.readlink(path := f"/proc/{pid}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}"):
            with open(path) as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    for number, descriptor in descriptors.items():
        os.dup2(descriptor, number)


def run_python(words):
    first, *rest = [word for word in words[:1] if word not in ("-u", "-P")] + words[1:]
    sys.argv = rest if first in ("-c", "-m") else [first, *rest]
    try:
        if first == "-c":
            exec(rest[0], {})
        elif first == "-m":
            runpy.run_module(rest[0], run_name="__main__")
        else:
            runpy.run_path(first, run_name="__main__")
    except SystemExit as error:
        return error.code or 0
    return 0


def out_of_the_way(descriptor):
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, FIRST_FREE)
    os.close(descriptor)
    return moved


def serve(connection):
    """Runs the command and reports its status, or kills it if the process that it stands in for ends."""
    request, descriptors, _, _ = socket.recv_fds(connection, 1 << 20, FIRST_FREE)
    pid, folder, variables, words, numbers = json.loads(request)
    if not (command := os.fork()):
        connection.close()
        moved = [out_of_the_way(descriptor) for descriptor in descriptors]
        take_the_place_of(pid, folder, variables, dict(zip(numbers, moved, strict=True)))
        status = run_python(words)
        sys.stdout.flush()
        os._exit(status)
    killer = threading.Thread(target=lambda: connection.recv(1) or os.kill(command, signal.SIGKILL))
    killer.start()
    # It stays a zombie, so that its number is not given out again while the thread may use it.
    ended = os.waitid(os.P_PID, command, os.WEXITED | os.WNOWAIT)
    with contextlib.suppress(BrokenPipeError):
        connection.send(b"%d" % ended.si_status)
    killer.join()
    os.waitpid(command, 0)


listener = socket.socket(fileno=int(sys.argv[1]))
sys.stdout.flush()
while True:
    accepted, _ = listener.accept()
    if not os.fork():
        try:
            listener.close()
            serve(accepted)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    accepted.close()
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
