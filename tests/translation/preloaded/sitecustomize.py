"""Has a fork of `server.py` stand in for each process that would import accelerate or DeepSpeed to launch.

The fork gets this process's command line, variables, folder, namespaces and descriptors. Workers, agents and
anything without PYTHON_PRELOADED_AT start as ever, but collect garbage less often.
"""

import atexit
import gc
import os
import sys

LAUNCHERS = (
    *("/bin/accelerate", "/bin/deepspeed", "-m deepspeed.launcher.launch", "-m torch.distributed.launch"),
    *("from reconvene.translation.child import", "/translator.py"),
)


def run_in_a_fork(address):
    import json
    import socket

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(address)
        listed = [int(name) for name in os.listdir("/proc/self/fd")]
        numbers = [n for n in listed if os.path.lexists(f"/proc/self/fd/{n}") and os.get_inheritable(n)]
        request = [os.getpid(), os.getcwd(), dict(os.environ), sys.orig_argv[1:], numbers]
        socket.send_fds(connection, [json.dumps(request).encode()], numbers)
        os._exit(int(connection.recv(16) or 1))


gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
# DeepSpeed passes on the variables that start with PYTHON, also over ssh.
address = os.environ.get("PYTHON_PRELOADED_AT")
if address and any(name in " ".join(sys.orig_argv[1:4]) for name in LAUNCHERS):
    run_in_a_fork(address)
