"""Decides when a State is saved, and resumes it. This is what the rest of recovery sees of checkpoints."""

import contextlib
import datetime
import errno
import functools
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from reconvene import log
from reconvene.console import say
from reconvene.ipc.worker_protocol import SaveStatus
from reconvene.recovery.checkpoint import location, ownership, resuming, staging
from reconvene.recovery.checkpoint.catalog import Catalog, Checkpoint
from reconvene.recovery.checkpoint.folder import Folder, SaveContents
from reconvene.recovery.checkpoint.ownership import FolderSummary, Ownership
from reconvene.recovery.checkpoint.ranks import Ranks
from reconvene.recovery.checkpoint.storage import Storage
from reconvene.recovery.checkpoint.writer import Reporter, Save, Writer
from reconvene.recovery.errors import CheckpointError, Interrupted
from reconvene.recovery.flat_values import FlatValue
from reconvene.recovery.partitioned_state import PartitionedState
from reconvene.recovery.partitions import Partition
from reconvene.recovery.pickles.allowlist import Allowlist
from reconvene.recovery.runtime import Runtime, is_started
from reconvene.recovery.runtime import current as current_runtime
from reconvene.recovery.sharing import SHARED, Key

logger = log.get_logger(__name__)

# How long training waits for the save before, if saving works and if not. Then the new one is skipped.
PATIENCE = 10.0
PATIENCE_IN_TROUBLE = 0.1
LOOK_EVERY = 0.25
FIRST_CHECK_TIMEOUT = 15.0
# Each call into the storage has its own deadline, so a rank that waits for another's needs none.
GROUP_TIMEOUT = datetime.timedelta(days=7)


class CheckpointSummary(NamedTuple):
    """What one rank knows of the checkpoints when a generation begins."""

    folder: FolderSummary
    saves: SaveStatus
    elapsed: float  # For how long the clock for `every_seconds` has run.


class Checkpoints:
    """Schedules the saves of one State, copies it for the writer, and resumes it."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        every_commits: int | None,
        every_seconds: float | None,
        keep: int,
        storage_options: Mapping[str, Any] | None,
        timeout: float,
        package: str = "",
    ) -> None:
        for name, count in (("every_commits", every_commits), ("keep", keep)):
            if (count is not None or name == "keep") and not (isinstance(count, int) and count > 0):
                raise ValueError(f"{name} must be a whole number above 0, not {count!r}")
        for name, seconds in (("every_seconds", every_seconds), ("timeout", timeout)):
            if (seconds is not None or name == "timeout") and not (seconds and 0 < seconds < math.inf):
                raise ValueError(f"{name} must be above 0, not {seconds!r}")
        self.ownership = Ownership(_open(folder, storage_options, timeout), storage_options)
        self.reporter = Reporter(SaveStatus(""))
        self.timeout = timeout
        self.on_diverged: Callable[[int], None] = lambda _: None
        """It hears, on every rank, of a save that has to be made again at a later commit."""
        self._package = package  # That of the code which has named the folder.
        self._every_commits = every_commits
        self._every_seconds = every_seconds
        self.keep = keep
        self._last_due = 0  # The last commit at which a save was due. It is the same on all ranks.
        self._clock_started = time.monotonic()  # When the present interval of `every_seconds` began.
        self._clock_was_started = self._clock_started  # The clock goes back to this if a save is cut short.
        self._writer: Writer | None = None
        self._writes: set[str] = set()
        self._buffers: dict[Key, FlatValue] = {}
        self._staged: Save | None = None  # The last save whose state was copied into the buffers.
        self._newest: Save | None = None

    @functools.cached_property
    def allowlist(self) -> Allowlist:
        """Returns what the pickles may use. It is fixed at the first entry, which is where a job resumes."""
        return Allowlist(self._package)

    @property
    def saved_commit(self) -> int:
        """Returns the last commit that is safe in the folder, or 0."""
        return self.reporter.saves.commit or 0

    @property
    def seconds_left(self) -> float | None:
        """Returns the seconds until `every_seconds` asks for a save, or None if that is not set."""
        if self._every_seconds is None:
            return None
        return max(0.0, self._every_seconds - (time.monotonic() - self._clock_started))

    def folder(self, **waiting: Any) -> Folder:
        """Returns the job's folder, with these settings of `Storage` for waiting."""
        storage = self.ownership.storage(**waiting)
        confirm = functools.partial(self.ownership.confirm, storage, reclaim=True)
        return Folder(storage, self.keep, self.ownership.owner, confirm)

    # The start and the end of a generation.

    def summary(self, runtime: Runtime, state: PartitionedState) -> CheckpointSummary:
        """Returns what this rank tells all others, for `join`."""
        saves, elapsed = self.reporter.saves, time.monotonic() - self._clock_started
        folder = self.ownership.summary(runtime, is_first_state=state.number == 0)
        heard = runtime.orders.assignment.saves if runtime.orders else None
        is_restarted = folder.earlier_url and not saves.folder
        if is_restarted and heard and heard.folder == location.without_password(folder.earlier_url):
            saves, elapsed = heard, time.time() - max(heard.at, heard.since)
        return CheckpointSummary(folder, saves, elapsed)

    def join(
        self, runtime: Runtime, state: PartitionedState, summaries: list[CheckpointSummary], writes: set[str]
    ) -> None:
        """Agrees with the other ranks, and takes the lease if none has it.

        This rank saves the parts in `writes`. A save that the last generation did not finish is due again.
        """
        self.ownership.join(runtime, [each.folder for each in summaries])
        known = [each.saves for each in summaries]
        latest = max(known, key=lambda each: (each.commit is not None, each.at))
        error = self.reporter.saves.error if latest.commit == self.reporter.saves.commit else ""
        folder = location.without_password(self.ownership.url)
        since = min(each.since or time.time() for each in known)
        self.reporter.begin(runtime, replace(latest, folder=folder, error=error, since=since))
        self._last_due, self._writes = self.saved_commit, writes
        self._clock_started = time.monotonic() - max(each.elapsed for each in summaries)
        if self._writer is None:  # It has a group of its own, as its collectives run beside the training's.
            ranks = Ranks(runtime.new_cpu_group(GROUP_TIMEOUT))
            self._writer = Writer(
                ranks, runtime.changed, self.folder, self._on_diverged, self.reporter, self.timeout
            )
            runtime.before_teardown(self._disconnect)
        if not self.ownership.is_held:
            with self._blocking(runtime, "open") as waiting:
                if not self.ownership.inherit(self._writer.ranks, waiting["is_cancelled"]):
                    self.ownership.take(self._writer.ranks, **waiting)
        runtime.update_status(tenure=self.ownership.bequest())
        self.ownership.keep_renewed(state)

    def _on_diverged(self, commit: int) -> None:
        self.on_diverged(commit)

    def _disconnect(self) -> None:
        if self._writer:
            self._writer.close()
        if self._last_due > self.saved_commit:
            self._clock_started = self._clock_was_started
        self._writer = self._staged = self._newest = None

    # Resuming.

    def resume(
        self, runtime: Runtime, state: PartitionedState, parts: Mapping[str, Partition]
    ) -> tuple[Checkpoint | None, dict[str, Checkpoint]]:
        """Finds the latest whole checkpoint, on all ranks together, and loads these parts on this one.

        Returns that checkpoint, and the one that each part has come from. Raises WrongSize on all ranks if
        the values fit only another world size.
        """
        assert self._writer
        ranks = self._writer.ranks
        with self._blocking(runtime, "resume from") as waiting:
            folder = ranks.own(lambda: self.folder(**waiting))
            latest, found = folder.find(ranks)
            origins = resuming.load(ranks, folder.storage, latest, found, state, parts) if latest else {}
        if SHARED not in parts:
            return latest, origins
        if latest:
            if ranks.rank == 0:
                _say_origin(folder.storage, latest, found)
            written = latest.manifest.written
            at = datetime.datetime.fromisoformat(written).timestamp() if written else time.time()
            if latest.manifest.identity != self.reporter.saves.identity:
                self.reporter.saved(latest, at)
        else:
            self.reporter.begin(runtime, replace(self.reporter.saves, commit=None, at=0.0, identity=""))
        self._last_due = self.saved_commit
        return latest, origins

    @contextlib.contextmanager
    def _blocking(self, runtime: Runtime, purpose: str) -> Iterator[dict[str, Any]]:
        """Yields the settings of `Storage` for work that training has to wait for."""
        folder, before = self.reporter.saves.folder, self.reporter.saves

        def on_trouble(text: str) -> None:
            self.reporter.trouble(f"waiting to {purpose} {folder}: {text}", purpose)

        runtime.update_status(waits_for_storage=True)
        try:
            yield {"retries": True, "is_cancelled": lambda: runtime.has_ended, "on_trouble": on_trouble}
        except OSError as error:
            if error.errno == errno.ECANCELED:
                raise Interrupted from None
            raise CheckpointError(f"cannot {purpose} {folder}: {error.strerror}") from None
        finally:
            runtime.update_status(waits_for_storage=False)
        self.reporter.begin(runtime, before)

    # Saving.

    def restart_clock(self) -> None:
        """Starts the next interval of `every_seconds`."""
        self._clock_started = time.monotonic()

    def is_due(self, commit: int) -> bool:
        """Tells whether `every_commits` asks for a save at this commit."""
        every = self._every_commits
        return every is not None and commit // every > self._last_due // every

    def lacks(self, commit: int) -> bool:
        """Tells whether this commit is later than the last one at which a save was due."""
        return commit > self._last_due

    def raise_if_failed(self) -> None:
        """Raises what has happened in the background and cannot be tried again."""
        if error := self.ownership.loss or (self._writer and self._writer.error):
            raise error

    def save(self, runtime: Runtime, state: PartitionedState) -> None:
        """Starts a save in the background. All ranks call it at one commit."""
        with runtime.changed:
            if (earlier := self._staged) and earlier.is_in_use and earlier is self._newest:
                patience = PATIENCE_IN_TROUBLE if self.reporter.saves.error else PATIENCE
                self._wait(runtime, lambda: not earlier.is_in_use, patience)
            is_free = not (earlier and earlier.is_in_use)
            if is_free:
                self._supersede()
        if not is_free:
            text = f"skipping the checkpoint of commit {state.commits}, as the one before is not finished"
            self.reporter.trouble(text, "skipped", on_all_ranks=True)
        self._add(runtime, state, is_staged=is_free, is_required=False)

    def save_now(self, runtime: Runtime, state: PartitionedState, *, has_begun: bool) -> None:
        """Saves, and returns when that is done. `has_begun` says that `save` was called for this very state.

        Raises CheckpointError once the storage has failed for the whole timeout.
        """
        save = self._newest if has_begun else None
        while not (save and self._wait_until_published(runtime, save)):
            self._supersede()
            self._wait(runtime, lambda: not (self._staged and self._staged.is_in_use))
            save = self._add(runtime, state, is_staged=True, is_required=True)

    def try_to_save(self, runtime: Runtime, state: PartitionedState, *, has_begun: bool) -> bool:
        """Works as `save_now` does, but returns False on all ranks as soon as one knows of any trouble."""
        if not has_begun:
            self.save(runtime, state)
        save = self._newest
        assert save
        while True:
            self._wait(runtime, lambda: save.is_done, LOOK_EVERY)
            is_hopeless = save.is_done or not save.contents or bool(self.reporter.saves.error)
            news = runtime.gather((save.is_published, is_hopeless and not save.is_published))
            if any(has_failed for _, has_failed in news):
                return False
            if all(is_published for is_published, _ in news):
                return True

    def _wait_until_published(self, runtime: Runtime, save: Save) -> bool:
        """Waits for a save. Returns False if a rank has skipped or cancelled it."""
        if self._staged is not save:
            self._supersede()
        save.update(is_required=True)
        self._wait(runtime, lambda: save.is_done)
        if save.failure:
            folder = self.reporter.saves.folder
            raise CheckpointError(f"cannot save commit {save.commit}: {save.failure.strerror} in {folder}")
        return save.is_published

    def _supersede(self) -> None:
        """Keeps the save that has the buffers from being tried again."""
        if staged := self._staged:
            staged.update(is_superseded=True)

    def cancel(self) -> None:
        """Gives up the save that is being written in the background."""
        if staged := self._staged:
            staged.update(is_cancelled=True)

    def _add(self, runtime: Runtime, state: PartitionedState, *, is_staged: bool, is_required: bool) -> Save:
        assert self._writer
        save = Save(runtime.changed, state.commits, None, is_in_use=is_staged, is_required=is_required)
        self._newest = save
        if is_staged:
            own = staging.stage(state, self._writer.ranks.rank, self._writes, self._buffers)
            save.contents = SaveContents(
                runtime.generation,
                save.commit,
                self._writer.ranks.size,
                [own],
                self.reporter.saves.identity,
                functools.partial(state.note_differing, sharings=own.sharings),
            )
            self._staged = save
        if self._last_due <= self.saved_commit:
            self._clock_was_started = self._clock_started
        self._last_due = save.commit
        logger.info("commit %d is due to be saved (skipped here: %s)", save.commit, not is_staged)
        self._writer.add(save)
        return save

    def _wait(self, runtime: Runtime, condition: Callable[[], bool], seconds: float | None = None) -> None:
        """Waits for the writer, whose calls into the storage have deadlines and say what they wait for."""
        writer = self._writer
        assert writer
        runtime.update_status(waits_for_storage=True)
        try:
            with runtime.changed:
                runtime.changed.wait_for(lambda: condition() or runtime.has_ended or writer.error, seconds)
        finally:
            runtime.update_status(waits_for_storage=False)
        runtime.check()
        self.raise_if_failed()


def _open(folder: str | os.PathLike[str], options: Mapping[str, Any] | None, timeout: float) -> Storage:
    """Opens the folder that the script names, and at the job's start checks that it can be written."""
    shown = location.without_password(os.fspath(folder))
    try:
        url = location.resolve(location.expand(folder))
        if url.startswith("memory://"):
            raise ValueError("it would be gone with this process")
        storage = replace(Storage.open(url, options), timeout=timeout)
        literal = Path(folder)  # Checkpoints in a local folder named `s3:` or `~` must not be missed.
        if os.path.abspath(literal) != url and any(literal.glob("commit-*")):
            advice = "move them to the directory that you meant"
            raise ValueError(f"there are checkpoints in {literal.absolute()}; {advice}")
        # Later on, the job has its folder already, and storage that is away must not stop a recovery.
        if not (is_started() and current_runtime().has_trained_before):
            first_check = replace(storage, timeout=min(timeout, FIRST_CHECK_TIMEOUT), retries=True)
            first_check.check_writable(ownership.DIRECTORY)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise CheckpointError(f"cannot keep checkpoints in {shown}: {reason}") from None
    return storage


def _say_origin(storage: Storage, latest: Checkpoint, found: Catalog) -> None:
    manifest = latest.manifest
    origin = f", which {manifest.writer} wrote at {manifest.written}" if manifest.writer else ""
    say(f"resuming from {storage}/{latest.name}{origin}")
    for other in found.checkpoints:
        if other.commit > latest.commit and SHARED in other.parts:
            why = "training did not continue from it"
            if other.era == latest.era:
                why = "it lacks a process set's part"
            say(f"skipping {other.name}, as {why}")
