"""The entry of the agent that `rc.launch` starts. Its jobs are given in the flags of `reconvene run`."""

from reconvene.agent import daemon
from reconvene.cli.run import configure


def main(descriptor: int) -> None:
    daemon.serve(descriptor, configure)
