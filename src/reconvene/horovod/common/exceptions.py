class HorovodInternalError(RuntimeError):
    """An operation has failed: a peer is lost, or the ranks asked for different things."""


class HostsUpdatedInterrupt(RuntimeError):
    """The job's workers are about to change. No work is lost."""

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__("the job's workers are about to change")
        self.skip_sync = skip_sync
