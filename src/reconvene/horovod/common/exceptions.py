"""The exceptions that Horovod's scripts catch."""


class HorovodInternalError(RuntimeError):
    """An operation has failed: a peer is lost, or the ranks asked for different things."""


class HostsUpdatedInterrupt(RuntimeError):
    """The job's workers are about to change. No work is lost."""

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__("the job's workers are about to change")
        self.skip_sync = skip_sync


class HorovodVersionMismatchError(ImportError):
    """An error that scripts catch around their imports. It is never raised, as nothing is compiled here."""

    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(
            f"Framework {name} installed with version {installed_version} but found version {version}."
        )
        self.name, self.version, self.installed_version = name, version, installed_version
