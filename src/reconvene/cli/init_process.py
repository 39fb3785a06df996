"""The duties of a container's first process.

The kernel drops every signal for which that one has no handler, and hands it all orphans. So it only
passes signals on and reaps, and the command runs as its child.
"""

import os
import signal

_OWN = {signal.SIGKILL, signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


def fork_command() -> int | None:
    """None in the child. In the parent, once that has ended: its exit code, negative for a signal."""
    watched = signal.valid_signals() - _OWN
    # If it were ignored, the kernel would reap the child before we saw its status.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    former_mask = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    if (child := os.fork()) == 0:
        signal.pthread_sigmask(signal.SIG_SETMASK, former_mask)
        return None
    while True:  # For as long as the command runs.
        if (signum := signal.sigwait(watched)) != signal.SIGCHLD:
            os.kill(child, signum)
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            if found[0] == child:
                return os.waitstatus_to_exitcode(found[1])
