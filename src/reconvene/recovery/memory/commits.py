"""Writes one worker's commits into its files, and keeps those that a recovery may need."""

import operator
import pickle
import threading
import time
import zlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from reconvene._compat.torch.state import copy_all
from reconvene.recovery import replication
from reconvene.recovery.errors import RecoveryError
from reconvene.recovery.flat_values import FlatValue
from reconvene.recovery.memory import device_copy, files, limits
from reconvene.recovery.memory.device_copy import DeviceCopier
from reconvene.recovery.memory.files import CommitFile, Index, NodeFiles, Record
from reconvene.recovery.memory.headers import Header, Version
from reconvene.recovery.memory.record_layout import RecordLayout
from reconvene.recovery.partitioned_state import PartitionedState
from reconvene.recovery.sharing import Key, Sharing

SLICES_DEADLINE = 60.0
LOOK_EVERY = 0.002

_nbytes = operator.attrgetter("nbytes")
_spec = operator.attrgetter("shape", "dtype", "is_cpu")


class Position(NamedTuple):
    """A worker's place in one generation."""

    run: str
    generation: int
    slot: int
    rank: int
    world_size: int
    place: int  # Its number among the workers that share its node's files.
    workers: int  # How many those are.
    copies: int  # How many files it may fill with its own commits, however scarce memory is.
    is_resumable: bool


class Commits:
    """A worker's commits of one State. `changed` guards all that the mirroring thread shares with it."""

    def __init__(self, state: PartitionedState, node: NodeFiles, position: Position, serial: int) -> None:
        """Takes over the worker's files. The first copy gets the number after `serial`."""
        self.node = node
        self.position = position
        self.changed = threading.Condition()
        self.serial = serial
        """The number of the last copy that has ended, well or not."""
        self.latest: Version | None = None
        self.stable: Version | None = None
        """The latest commit that every rank holds and has mirrored. It is not overwritten."""
        self.wanted: int | None = None
        """The serial of the commit that is to become stable next. That is not overwritten either."""
        self.check_at: int | None = None
        """The serial of the commit at which the sliced values are to be checked in full."""
        self.checksums: tuple[int, dict[Key, int]] = (0, {})
        """The serial of the last such commit, and the digests of those values."""
        self._state = state
        self._last_commit = state.commits
        self._rolled_back_to: Version | None = None
        self._run = run_number(position.run)
        self._versions = self._read_versions()
        self._sizes: object = None
        self._specs: object = None
        self._layout: RecordLayout | None = None
        self._targets: dict[CommitFile, tuple[Tensor, list[Tensor]]] = {}
        self._gpu: torch.device | None = None  # The first that holds any of the state.
        self._copier: DeviceCopier | None = None

    def keep_only(self, stable: Version | None, latest: Version | None) -> None:
        """Erases this worker's other records. With none to keep, it gives their memory back too."""
        self.stable, self.latest, self.wanted = stable, latest, latest.serial if latest else None
        for file in (*self.node.own, *self.node.mirrors):
            if not (stable or latest):
                self._targets.pop(file, None)
                file.free()
            elif (header := file.header()) and header.version not in (stable, latest):
                file.erase()
        self._versions = self._read_versions()

    def write(self) -> None:
        """Copies the state as it is now. Raises OSError if there is no room for that."""
        self.flush()
        state, position = self._state, self.position
        values = state.flatten()
        layout, sources = self._lay_out(values)
        # It follows the count of commits, so that one that was cut short leaves this rank in step.
        serial = self.serial + max(1, state.commits - self._last_commit)
        version = Version(position.generation, serial, state.commits)
        treespecs = [value.treespec for value in values.values()]
        index = Index(tuple(state.parts), treespecs, layout.pickled, state.differing, state.first_digests)
        pickled = pickle.dumps(tuple(index))
        file = self._take_file()
        data = file.reserve(layout.index_at + len(pickled))
        file.write(layout.index_at, pickled)
        if self._targets.get(file, (None,))[0] is not data:
            with torch.inference_mode(False):  # Or only a commit in inference mode could write to them.
                self._targets[file] = data, layout.targets(data)
        targets = self._targets[file][1]
        if version.serial == self.check_at:
            self.checksums = version.serial, {key: replication.digest(values[key]) for key in layout.sliced}

        def on_end(is_right: bool) -> None:
            if is_right:
                file.write_header(self._header(version, layout, targets, len(pickled)))
            with self.changed:
                self.serial, self._last_commit = version.serial, version.commit
                if is_right:
                    self._versions[file] = self.latest = version
                self.changed.notify_all()

        self._copy(data, targets, sources, on_end)

    def flush(self) -> None:
        """Waits until the last commit has left the GPUs."""
        if self._copier:
            self._copier.wait()

    def close(self) -> None:
        """Lets the last commit arrive, and stops watching the optimizers."""
        if copier := self._copier:
            self._copier = None
            copier.close()
        self._targets.clear()  # They would keep a file's pages pinned after a later State has freed it.

    def record(self, serial: int) -> Record | None:
        """Returns this worker's record with this serial, if it has one."""
        with self.changed:
            held = [(file, each) for file, each in self._versions.items() if each and each.serial == serial]
        # A later State may have taken the files over.
        return next(
            (r for file, version in held for r in file.records() if r.header.version == version), None
        )

    def end_training(self) -> None:
        """Marks the last commit as the end of a training, so that a new worker does not go on from it."""
        self.flush()
        if self.latest and (record := self.record(self.latest.serial)):
            record.end_training()

    def load_latest(self, restore: Callable[[dict[Key, FlatValue]], None], check: Callable[[], None]) -> None:
        """Gives the last commit to `restore`. Raises RecoveryError if the node does not have all of it.

        It calls `check` while it waits for the node's other workers, which may be dead.
        """
        self.flush()
        if self.latest and self.latest.commit != self._last_commit:
            raise RecoveryError(
                f"commit {self._last_commit} cannot be rolled back to, as the script changed its parameters "
                "while they were being copied from the GPU; call torch.cuda.synchronize() before it does"
            )
        record = self.record(self.latest.serial) if self.latest else None
        if record is None:
            raise RecoveryError("there is no commit in memory, as another State has been trained since")
        neighbours = []
        if record.header.slices:
            self._rolled_back_to = self.latest
            neighbours = self._wait_for_slices(record, check)
        restore(files.assemble(record, list(record.layouts), neighbours))
        if not all(neighbour.is_intact for neighbour in neighbours):
            raise RecoveryError("another worker of this node has gone on committing during the rollback")

    def _read_versions(self) -> dict[CommitFile, Version | None]:
        return {file: (header := file.header()) and header.version for file in self.node.own}

    def _wait_for_slices(self, record: Record, check: Callable[[], None]) -> list[Record]:
        header, give_up = record.header, time.monotonic() + SLICES_DEADLINE
        while True:
            own = [each for each in self.node.records() if not each.file.is_mirror]
            found = [each for each in own if each.header.version == header.version]
            if any(each.header.sample != header.sample for each in found):
                raise RecoveryError(
                    f"commit {header.version.commit} cannot be rolled back to, as the ranks' models have "
                    "only just begun to differ, and it has each tensor from one of them"
                )
            if len(found) == header.slices:
                return found
            check()
            if time.monotonic() > give_up:
                raise RecoveryError(
                    f"a rollback needs commit {header.version.commit} of all workers of this node, and has "
                    f"waited {SLICES_DEADLINE:g} s for that; commit on every rank equally often"
                )
            time.sleep(LOOK_EVERY)

    def _lay_out(self, values: Mapping[Key, FlatValue]) -> tuple[RecordLayout, list[Tensor]]:
        """Returns the layout for these values, which is the last one if it fits, and the tensors to copy."""
        state, position = self._state, self.position
        # Of another worker's slice only the sizes matter, and they are far cheaper to read than shapes.
        sizes = [(key, v.shards, v.buffers, [*map(_nbytes, v.tensors)]) for key, v in values.items()]
        diverged = state.diverged  # It is read once, as the mirroring thread may add to it.
        if self._layout and (sizes, diverged) == self._sizes:
            sources = self._layout.sources(values)
            if [*map(_spec, sources)] == self._specs:
                return self._layout, sources
        sharings = state.sharings()
        replicas = {key for key, sharing in sharings.items() if sharing is Sharing.REPLICATED}
        replicas = replicas - diverged if position.world_size > 1 else set()
        with torch.inference_mode(False):
            layout = RecordLayout(values, sharings, replicas, position.place, position.workers)
        sources = layout.sources(values)
        self._targets.clear()
        self._gpu = next((tensor.device for tensor in sources if tensor.is_cuda), None)
        self._layout, self._sizes, self._specs = layout, (sizes, diverged), [*map(_spec, sources)]
        return layout, sources

    def _take_file(self) -> CommitFile:
        """Erases the file to write to: a used one that nothing needs, else a new one, else the latest."""
        with self.changed:
            versions = self._versions
            used = [file for file, version in versions.items() if version or file in self._targets]
            free = [file for file in used if not self._is_kept(versions[file])]
            choices = [file for file in free if not versions[file] or versions[file] != self.latest]
            if not choices and not self._may_take_another(used):
                choices = free
            file = choices[0] if choices else max(versions.keys() - used, key=lambda file: file.size)
            versions[file] = None
        file.erase()
        return file

    def _may_take_another(self, used: list[CommitFile]) -> bool:
        """Tells whether to fill one more file, so that the latest commit stays while the next is made."""
        # After a rollback, the node's slower workers may still be reading the latest.
        if len(used) < self.position.copies or self.latest == self._rolled_back_to:
            return True
        # A round has outlasted a step. A peer that dies one commit behind would cost all the steps since.
        return limits.can_spare(self.position.workers * max(file.size for file in used))

    def _is_kept(self, version: Version | None) -> bool:
        return version is not None and (version == self.stable or version.serial == self.wanted)

    def _copy(
        self, data: Tensor, targets: list[Tensor], sources: list[Tensor], on_end: Callable[[bool], None]
    ) -> None:
        with torch.no_grad():
            if self._gpu is None:
                if sources:
                    copy_all(targets, sources)
                on_end(True)
                return
            assert self._layout
            device_copy.pin(data, self._gpu)
            optimizers = (each for part in self._state.parts.values() for each in part.optimizers())
            self._copier = self._copier or DeviceCopier(optimizers)
            self._copier.start(targets, sources, self._layout.only_steps_change(), on_end)

    def _header(
        self, version: Version, layout: RecordLayout, targets: list[Tensor], index_bytes: int
    ) -> Header:
        state, position, sample = self._state, self.position, layout.checksum
        for tensor in targets[len(targets) - layout.sample_count :]:
            sample = replication.crc(tensor, sample)
        return Header(
            version=version,
            is_resumable=position.is_resumable,
            is_per_rank=state.is_per_rank,
            uses_randomness=state.uses_randomness,
            run=self._run,
            slot=position.slot,
            rank=position.rank,
            world_size=position.world_size,
            slices=position.workers if layout.sliced else 0,
            sample=sample,
            slice_bytes=layout.slice_bytes,
            own_bytes=layout.own_bytes,
            index_bytes=index_bytes,
        )


def run_number(run: str) -> int:
    """Returns what stands for a run in a header."""
    return zlib.crc32(run.encode())
