"""Tells the user and the agent how saving goes."""

import time

import torch.distributed as dist

from reconvene.console import say
from reconvene.ipc.worker_protocol import SaveStatus
from reconvene.recovery.runtime import Runtime

# Storage that keeps failing in one way is mentioned again after this long.
REMINDER = 60.0


class Reporter:
    """Holds the last good save of one folder, and the trouble that has come since."""

    def __init__(self) -> None:
        self.saves = SaveStatus("")
        self._run: Runtime | None = None
        self._speaks = False
        self._said: dict[object, float] = {}

    def begin(self, run: Runtime, saves: SaveStatus) -> None:
        """Starts a generation with what its ranks have agreed on."""
        self._run, self._speaks = run, dist.get_rank() == 0
        self._tell(saves)

    def saved(self, commit: int, at: float | None = None) -> None:
        """Notes a checkpoint that has been published, or resumed from."""
        if self.saves.error and self._speaks and at is None:
            say(f"saved commit {commit} in {self.saves.folder}, so saving works again")
        self._said.clear()
        self._tell(SaveStatus(self.saves.folder, commit, at or time.time()))

    def trouble(self, text: str, kind: object, *, on_all_ranks: bool = False) -> None:
        """Reports a failure or a delay. Of one that all ranks have met together, only rank 0 speaks."""
        now = time.monotonic()
        if now < self._said.get(kind, now):
            return
        self._said[kind] = now + REMINDER
        if self._speaks or not on_all_ranks:
            say(text)
        self._tell(SaveStatus(self.saves.folder, self.saves.commit, self.saves.at, text))

    def _tell(self, saves: SaveStatus) -> None:
        self.saves = saves
        if self._run:
            self._run.update_status(saves=saves)
