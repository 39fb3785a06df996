"""The entry of the agent that `rc.launch` starts. Its jobs are given in the flags of `reconvene run`."""

from reconvene.agent import resident
from reconvene.cli.run import configure


def main(descriptor: int) -> None:
    resident.serve(descriptor, configure)
