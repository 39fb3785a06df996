"""When checkpoints are written, and the thread that writes them while training goes on."""

import math
import os
import threading
import time
from collections.abc import Sequence

import torch.distributed as dist

from reconvene.processes.console import say
from reconvene.recovery import records
from reconvene.recovery.checkpoint_folder import Checkpoint, CheckpointFolder
from reconvene.recovery.errors import RecoveryError, is_lost_connection
from reconvene.recovery.records import Record
from reconvene.recovery.runtime import Runtime
from reconvene.recovery.state import Holdings


class Checkpoints:
    def __init__(
        self,
        folder: str | os.PathLike[str],
        every_commits: int | None,
        every_seconds: float | None,
        keep: int,
    ) -> None:
        for name, value in (("every_commits", every_commits), ("keep", keep)):
            if (value is not None or name == "keep") and not (isinstance(value, int) and value > 0):
                raise ValueError(f"{name} must be a whole number above 0, not {value!r}")
        if every_seconds is not None and not 0 < every_seconds < math.inf:
            raise ValueError(f"every_seconds must be above 0, not {every_seconds!r}")
        self.folder = CheckpointFolder(folder, keep)
        self._every_commits = every_commits
        self._every_seconds = every_seconds
        self._published = 0
        self._begun = 0
        """The last commit that a save was begun for. Unlike `_published`, it is the same on all ranks."""
        self._clock_started = self._clock_was_started = time.monotonic()
        self._group: dist.ProcessGroup | None = None
        self._writer: threading.Thread | None = None
        self._error: BaseException | None = None
        self._staged: dict[tuple[str, str], Record] = {}
        self._writes: set[str] = set()

    @property
    def schedule(self) -> tuple[int, float]:
        """The last commit that is safe on disk, and how long the clock has run."""
        return self._published, time.monotonic() - self._clock_started

    @property
    def seconds_left(self) -> float | None:
        return self._every_seconds and max(0.0, self._every_seconds - self.schedule[1])

    def agree_on_schedule(self, schedules: Sequence[tuple[int, float]], writes: set[str]) -> None:
        """So a save that the last generation did not finish is due again. This rank writes these parts."""
        self._published = self._begun = max(commit for commit, _ in schedules)
        self._clock_started = time.monotonic() - max(elapsed for _, elapsed in schedules)
        self._writes = writes

    def restart_clock(self) -> None:
        self._clock_started = time.monotonic()

    def is_due(self, commit: int) -> bool:
        return (
            self._every_commits is not None
            and commit // self._every_commits > self._begun // self._every_commits
        )

    def lacks(self, commit: int) -> bool:
        return commit > self._begun

    def find(self, run: Runtime) -> Checkpoint | None:
        """The latest that is whole. All ranks call it."""
        checkpoint = self.folder.find(run.gather)
        self._published = self._begun = max(self._published, checkpoint.commit if checkpoint else 0)
        return checkpoint

    def connect(self, run: Runtime) -> None:
        """A group of its own, as its collectives run beside the training's."""
        self._group = self._group or run.new_cpu_group()

    def disconnect(self) -> None:
        """Once the group is cut. The wait is for this rank's own disk."""
        if self._writer:
            self._writer.join()
        self._writer = self._group = self._error = None

    def save(self, holdings: Holdings, commit: int) -> None:
        """All ranks call it at one commit. It waits only for the save before."""
        self.wait(insist=False)
        holdings.note_sets()
        old, self._staged = self._staged, {}
        for part_name, part in holdings.parts.items():
            if holdings.sharded or part_name in self._writes:
                for name, record in part.take_apart().items():
                    self._staged[part_name, name] = records.copy_of(
                        record, old.pop((part_name, name), None), "cpu"
                    )
        self._begun, self._clock_was_started = commit, self._clock_started
        self._writer = threading.Thread(
            target=self._write, args=[commit], name="reconvene-checkpoint", daemon=True
        )
        self._writer.start()

    def wait(self, *, insist: bool) -> None:
        """For as long as the disk takes. A failure stops training only if we `insist` on this checkpoint."""
        if self._writer:
            self._writer.join()
        error, self._writer, self._error = self._error, None, None
        if error and is_lost_connection(error):
            raise error
        if error and insist:
            raise RecoveryError(f"cannot write a checkpoint in {self.folder.path}: {error}") from error

    def _write(self, commit: int) -> None:
        assert self._group
        try:
            self.folder.write(commit, self._staged, self._writes, self._group)
            self._published = commit
        except Exception as error:
            self._error = error
            if is_lost_connection(error):
                self._clock_started = self._clock_was_started
            elif self._group.rank() == 0:
                say(f"cannot write the checkpoint of commit {commit} in {self.folder.path}: {error}")
