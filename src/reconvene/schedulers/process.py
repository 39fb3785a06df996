"""What schedulers expect of a command's process: a status, a last message, and the duties of pid 1."""

import os
import signal
import sys
from collections.abc import Callable

from reconvene import log
from reconvene.errors import COMMAND_ERRORS, error_status, signal_status
from reconvene.schedulers.kubernetes import leave_termination_message

_NOT_FORWARDED = {signal.SIGKILL, signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


def run_command(command: Callable[[], int]) -> int:
    """Calls a command and returns its exit status. An error in COMMAND_ERRORS ends it with one line."""
    _fill_standard_descriptors()
    if os.getpid() == 1 and (status := _fork_as_init()) is not None:
        return status
    try:
        return command()
    except COMMAND_ERRORS as error:
        _report_failure(str(error))
        return error_status(error)
    except KeyboardInterrupt as error:
        log.swallowed(error)
        return signal_status(signal.SIGINT)


def _fill_standard_descriptors() -> None:
    """Opens /dev/null on any that is closed, or a socket would take its number and get workers' output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _fork_as_init() -> int | None:
    """Forks, and returns None in the child. The parent returns the child's status once that has ended.

    The kernel drops every signal for which a container's first process has no handler, and hands it all
    orphans. So that process only passes signals on and reaps, and the command runs as its child.
    """
    watched = signal.valid_signals() - _NOT_FORWARDED
    # If it were ignored, the kernel would reap the child before we saw its status.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    former_mask = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    if (child := os.fork()) == 0:
        signal.pthread_sigmask(signal.SIG_SETMASK, former_mask)
        return None
    while True:  # For as long as the command runs.
        if (signum := signal.sigwait(watched)) != signal.SIGCHLD:
            os.kill(child, signum)
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            if reaped[0] == child:
                return _status_of(os.waitstatus_to_exitcode(reaped[1]))


def _status_of(exit_code: int) -> int:
    if exit_code >= 0:
        return exit_code
    _report_failure(f"the launcher was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})")
    return signal_status(-exit_code)


def _report_failure(text: str) -> None:
    print(f"reconvene: {text}", file=sys.stderr)
    leave_termination_message(text)
