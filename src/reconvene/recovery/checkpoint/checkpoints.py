"""Decides when a State is saved, and resumes it. This is what the rest of recovery sees of checkpoints."""

import contextlib
import datetime
import errno
import functools
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from reconvene.console import say
from reconvene.ipc.worker_protocol import SaveStatus
from reconvene.recovery import flat_values, runtime
from reconvene.recovery.checkpoint import catalog, layout, location, ownership
from reconvene.recovery.checkpoint.catalog import Catalog, Checkpoint
from reconvene.recovery.checkpoint.folder import Contents, Folder
from reconvene.recovery.checkpoint.ownership import Claim, Ownership
from reconvene.recovery.checkpoint.ranks import Ranks
from reconvene.recovery.checkpoint.reporting import Reporter
from reconvene.recovery.checkpoint.storage import Storage
from reconvene.recovery.checkpoint.writer import Save, Writer
from reconvene.recovery.errors import CheckpointError, Interrupted
from reconvene.recovery.flat_values import FlatValue
from reconvene.recovery.partitions import Partition
from reconvene.recovery.runtime import Runtime
from reconvene.recovery.state import EVERYONE, StateStore

# How long training waits for the save before, if saving works and if not. Then the new one is skipped.
PATIENCE = 10.0
PATIENCE_IN_TROUBLE = 0.1
FIRST_CHECK_TIMEOUT = 15.0
# Each call into the storage has its own deadline, so a rank that waits for another's needs none.
GROUP_TIMEOUT = datetime.timedelta(days=7)


class Offer(NamedTuple):
    """What one rank knows of the checkpoints when a generation begins."""

    claim: Claim
    saved: tuple[int, float] | None
    """The last commit that is safe in the folder, and when it was saved."""
    continues: str
    elapsed: float
    """For how long the clock for `every_seconds` has run."""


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
    ) -> None:
        for name, value in (("every_commits", every_commits), ("keep", keep)):
            if (value is not None or name == "keep") and not (isinstance(value, int) and value > 0):
                raise ValueError(f"{name} must be a whole number above 0, not {value!r}")
        for name, seconds in (("every_seconds", every_seconds), ("timeout", timeout)):
            if (seconds is not None or name == "timeout") and not (seconds and 0 < seconds < math.inf):
                raise ValueError(f"{name} must be above 0, not {seconds!r}")
        self.ownership = Ownership(_open(folder, storage_options, timeout), storage_options)
        self.reporter = Reporter()
        self.timeout = timeout
        self.continues = ""
        """The identity of the checkpoint that this run last resumed from or wrote."""
        self._every_commits = every_commits
        self._every_seconds = every_seconds
        self._keep = keep
        self._begun = 0
        """The last commit that a save was due at. It is the same on all ranks."""
        self._clock_started = self._clock_was_started = time.monotonic()
        self._writer: Writer | None = None
        self._writes: set[str] = set()
        self._buffers: dict[tuple[str, str], FlatValue] = {}
        self._staged: Save | None = None
        """The last save whose state was copied into the buffers."""
        self._newest: Save | None = None

    @property
    def saved_commit(self) -> int:
        return self.reporter.saves.commit or 0

    @property
    def seconds_left(self) -> float | None:
        """Returns the time until the next save by the clock, if there are such."""
        return self._every_seconds and max(
            0.0, self._every_seconds - (time.monotonic() - self._clock_started)
        )

    def folder(self, *, reclaim: bool = True, **waiting: Any) -> Folder:
        """Returns the job's folder, with these settings of `Storage` for waiting."""
        storage = self.ownership.storage(**waiting)
        confirm = functools.partial(self.ownership.confirm, storage, reclaim=reclaim)
        return Folder(storage, self._keep, self.ownership.owner, confirm)

    # The start and the end of a generation.

    def offer(self, run: Runtime, state_store: StateStore) -> Offer:
        """Returns this rank's part of the exchange that `join` concludes."""
        saves = self.reporter.saves
        claim = self.ownership.claim(run, is_first_state=state_store.number == 0)
        saved = None if saves.commit is None else (saves.commit, saves.at)
        return Offer(claim, saved, self.continues, time.monotonic() - self._clock_started)

    def join(self, run: Runtime, state_store: StateStore, offers: Sequence[Offer], writes: set[str]) -> None:
        """Agrees with the other ranks, and takes the lease if none has it. This rank writes these parts.

        A save that the last generation did not finish is due again.
        """
        self.ownership.join(run, [offer.claim for offer in offers])
        latest = max(offers, key=lambda offer: offer.saved or (-1, 0.0))
        commit, at = latest.saved or (None, 0.0)
        error = self.reporter.saves.error if commit == self.reporter.saves.commit else ""
        self.reporter.begin(run, SaveStatus(location.without_password(self.ownership.url), commit, at, error))
        self.continues, self._begun, self._writes = latest.continues, self.saved_commit, writes
        self._clock_started = time.monotonic() - max(offer.elapsed for offer in offers)
        if self._writer is None:  # It has a group of its own, as its collectives run beside the training's.
            ranks = Ranks(run.new_cpu_group(GROUP_TIMEOUT))
            self._writer = Writer(
                ranks, run.changed, self.folder, self.published, self.reporter, self.timeout
            )
            run.before_teardown(self._disconnect)
        if not self.ownership.is_held:
            with self._blocking(run, "open") as waiting:
                self.ownership.take(self._writer.ranks, **waiting)
        self.ownership.keep_renewed(state_store, lambda each: each.commits)

    def _disconnect(self) -> None:
        if self._writer:
            self._writer.close()
        if self._begun > self.saved_commit:
            self._clock_started = self._clock_was_started
        self._writer = self._staged = self._newest = None

    # Resuming.

    def resume(
        self, run: Runtime, parts: Mapping[str, Partition]
    ) -> tuple[Checkpoint | None, dict[str, Checkpoint]]:
        """Finds the latest whole checkpoint, on all ranks together, and loads these parts on this one.

        Returns that checkpoint, and the one that each part has come from.
        """
        assert self._writer
        ranks, folders = self._writer.ranks, list[Folder]()
        origins: dict[str, Checkpoint] = {}
        with self._blocking(run, "resume from") as waiting:
            ranks.each(lambda: folders.append(self.folder(**waiting)))
            latest, found = folders[0].find(ranks)
            if latest is None:
                return None, origins
            ranks.each(lambda: origins.update(_load(folders[0].storage, latest, found, parts)))
        if EVERYONE in origins and ranks.rank == 0:
            _say_origin(folders[0].storage, latest, found)
        if self.reporter.saves.commit is None:
            written = latest.manifest.written
            at = datetime.datetime.fromisoformat(written).timestamp() if written else time.time()
            self.reporter.saved(latest.commit, at)
            self.continues, self._begun = latest.manifest.identity, latest.commit
        return latest, origins

    @contextlib.contextmanager
    def _blocking(self, run: Runtime, purpose: str) -> Iterator[dict[str, Any]]:
        """Yields the settings of `Storage` for work that training has to wait for."""
        folder, before = self.reporter.saves.folder, self.reporter.saves

        def on_trouble(text: str) -> None:
            self.reporter.trouble(f"waiting to {purpose} {folder}: {text}", purpose)

        run.update_status(waits_for_storage=True)
        try:
            yield {"retries": True, "is_cancelled": lambda: run.has_ended, "on_trouble": on_trouble}
        except OSError as error:
            if error.errno == errno.ECANCELED:
                raise Interrupted from None
            raise CheckpointError(f"cannot {purpose} {folder}: {error.strerror}") from None
        finally:
            run.update_status(waits_for_storage=False)
        self.reporter.begin(run, before)

    # Saving.

    def restart_clock(self) -> None:
        self._clock_started = time.monotonic()

    def is_due(self, commit: int) -> bool:
        every = self._every_commits
        return every is not None and commit // every > self._begun // every

    def lacks(self, commit: int) -> bool:
        return commit > self._begun

    def raise_if_failed(self) -> None:
        """Raises what has happened in the background and cannot be tried again."""
        if error := self.ownership.loss or (self._writer and self._writer.error):
            raise error

    def save(self, run: Runtime, state_store: StateStore) -> None:
        """Starts a save in the background. All ranks call it at one commit."""
        with run.changed:
            if (earlier := self._staged) and earlier.is_in_use and earlier is self._newest:
                patience = PATIENCE_IN_TROUBLE if self.reporter.saves.error else PATIENCE
                self._wait(run, lambda: not earlier.is_in_use, patience)
            is_free = not (earlier and earlier.is_in_use)
            if is_free:
                self._supersede(run)
        if not is_free:
            text = (
                f"skipping the checkpoint of commit {state_store.commits}, as the one before is not finished"
            )
            self.reporter.trouble(text, "skipped", on_all_ranks=True)
        self._add(run, state_store, is_staged=is_free, is_required=False)

    def save_now(self, run: Runtime, state_store: StateStore, *, has_begun: bool) -> None:
        """SaveStatus, and returns when that is done. `has_begun` if `save` was called for this very state.

        Raises CheckpointError once the storage has failed for the whole timeout.
        """
        save = self._newest if has_begun else None
        while not (save and self._insist(run, save)):
            self._supersede(run)
            self._wait(run, lambda: not (self._staged and self._staged.is_in_use))
            save = self._add(run, state_store, is_staged=True, is_required=True)

    def _insist(self, run: Runtime, save: Save) -> bool:
        """Waits for a save. Returns False if a rank has skipped or cancelled it."""
        if self._staged is not save:
            self._supersede(run)
        with run.changed:
            save.is_required = True
            run.changed.notify_all()
        self._wait(run, lambda: save.is_done)
        if save.failure:
            folder = self.reporter.saves.folder
            raise CheckpointError(f"cannot save commit {save.commit}: {save.failure.strerror} in {folder}")
        return save.is_published

    def _supersede(self, run: Runtime) -> None:
        """Keeps the save that has the buffers from being tried again."""
        with run.changed:
            if self._staged:
                self._staged.is_superseded = True
                run.changed.notify_all()

    def cancel(self, run: Runtime) -> None:
        """Gives up the save that is being written in the background."""
        with run.changed:
            if self._staged:
                self._staged.is_cancelled = True
                run.changed.notify_all()

    def published(self, checkpoint: Checkpoint) -> None:
        """Notes a checkpoint that this run has written."""
        self.continues = checkpoint.manifest.identity
        self.reporter.saved(checkpoint.commit)

    def _add(self, run: Runtime, state_store: StateStore, *, is_staged: bool, is_required: bool) -> Save:
        assert self._writer
        save = self._newest = Save(state_store.commits, None, is_in_use=is_staged, is_required=is_required)
        if is_staged:
            with (
                state_store.lock
            ):  # A save of the last commit, which this one would disturb, may be going on.
                self._stage(state_store)
                save.contents = Contents(
                    run.generation, save.commit, self._buffers, self._writes, self.continues
                )
                self._staged = save
        if self._begun <= self.saved_commit:
            self._clock_was_started = self._clock_started
        self._begun = save.commit
        self._writer.add(save)
        return save

    def _stage(self, state_store: StateStore) -> None:
        """Copies what this rank writes to the CPU, into the buffers of the save before."""
        state_store.note_sets()
        old, self._buffers = self._buffers, {}
        for part_name, part in state_store.parts.items():
            if state_store.sharded or part_name in self._writes:
                for name, record in part.take_apart().items():
                    earlier = old.pop((part_name, name), None)
                    self._buffers[part_name, name] = flat_values.copy_of(record, earlier, "cpu")

    def _wait(self, run: Runtime, condition: Callable[[], bool], seconds: float | None = None) -> None:
        """Waits for the writer, whose calls into the storage have deadlines and say what they wait for."""
        writer = self._writer
        assert writer
        run.update_status(waits_for_storage=True)
        try:
            with run.changed:
                run.changed.wait_for(lambda: condition() or run.has_ended or writer.error, seconds)
        finally:
            run.update_status(waits_for_storage=False)
        run.check()
        self.raise_if_failed()


def _open(folder: str | os.PathLike[str], options: Mapping[str, Any] | None, timeout: float) -> Storage:
    """Opens the folder that the script names, and at the job's start checks that it can be written."""
    shown = location.without_password(os.fspath(folder))
    try:
        url = location.resolve(location.expand(folder))
        if url.startswith("memory://"):
            raise ValueError("it would be gone with this process")
        storage = replace(Storage.open(url, options), timeout=timeout)
        _refuse_to_miss(Path(folder), url)
        # Later on, the job has its folder already, and storage that is away must not stop a recovery.
        if not runtime.is_started() or not runtime.current().has_trained_before:
            first_check = replace(storage, timeout=min(timeout, FIRST_CHECK_TIMEOUT), retries=True)
            first_check.check_writable(ownership.DIRECTORY)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise CheckpointError(f"cannot keep checkpoints in {shown}: {reason}") from None
    return storage


def _refuse_to_miss(literal: Path, url: str) -> None:
    """Raises ValueError if checkpoints lie in a local folder with a name such as `s3:` or `~`."""
    if os.path.abspath(literal) != url and any(literal.glob("commit-*")):
        raise ValueError(
            f"there are checkpoints in {literal.absolute()}; move them to the folder that is meant"
        )


def _load(
    storage: Storage, latest: Checkpoint, found: Catalog, parts: Mapping[str, Partition]
) -> Iterator[tuple[str, Checkpoint]]:
    """Loads each part from the last checkpoint that has it, as its set may have been inactive since."""
    for name, part in parts.items():
        for checkpoint in found.checkpoints:
            if name not in checkpoint.parts or checkpoint.commit > latest.commit:
                continue
            if checkpoint != latest and (problem := catalog.damage(storage, checkpoint)):
                say(f"passing over {storage}/{checkpoint.name} for {name}, as it is damaged ({problem})")
                continue
            layout.StoredPart(storage, checkpoint, name).restore(part)
            yield name, checkpoint
            break


def _say_origin(storage: Storage, latest: Checkpoint, found: Catalog) -> None:
    described = latest.manifest
    origin = f", which {described.writer} wrote at {described.written}" if described.writer else ""
    say(f"resuming from {storage}/{latest.name}{origin}")
    for other in found.checkpoints:
        if other.commit > latest.commit and EVERYONE in other.parts:
            why = (
                "it lacks a process set's part"
                if other.era == latest.era
                else "training did not go on from it"
            )
            say(f"passing over {other.name}, as {why}")
