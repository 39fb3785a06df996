"""The exit statuses that are our own, and the errors that end a command with one line."""

USAGE = 2
# Kubeflow retries 128 and above, and signals end at 192.
NEVER_FORMED = 200
NODE_LOST = 201
LAUNCHER_FAILED = 202
HUNG = 203


def signal_status(signum: int) -> int:
    return 128 + signum


class UsageError(Exception):
    """What the user asked for cannot be done as asked. The text names the cause and the mend."""


class LauncherError(Exception):
    """The machine or one of our own processes failed, through no fault of the script."""
