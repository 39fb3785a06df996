"""The parts of a State: one that all ranks share, and one for each process set, with their last commits."""

import pickle
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reconvene.recovery import flat_values, gpus, runtime, stateful
from reconvene.recovery.errors import RecoveryError
from reconvene.recovery.flat_values import FlatValue

# Checkpoints hold all five of these strings.
SHARED = ""  # The name of the part that every rank holds.
SETS = "_process_sets"  # The value in that part that lists the process sets.
STATEFUL = "stateful"  # A value that is restored by loading state into it.
ORIGINAL = "original"  # A plain value that is still the object that the script gave at first.
ASSIGNED = "assigned"  # A plain value that the elastic function has assigned.


class Snapshot(NamedTuple):
    """A copy of one part's values, as they were at one commit."""

    generation: int
    commit: int
    flat: dict[str, FlatValue]


class Partition:
    """One part of a State: named values that are committed, healed and saved together."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.snapshots: list[Snapshot] = []  # The latest is last.
        self.sealed = False
        """Whether an elastic function is running, which a new worker enters with only the earlier values."""
        self._stateful: set[str] = set()
        self._originals: dict[str, object] = {}

    def put(self, name: str, value: object) -> None:
        """Sets a value. Raises RecoveryError if the part is sealed and a stateful object is involved."""
        is_stateful = stateful.is_stateful(value)
        if not self.sealed:
            stateful.check(name, value)
            self._originals[name] = value
            if is_stateful:
                self._stateful.add(name)
            else:
                self._stateful.discard(name)
        elif (is_stateful or name in self._stateful) and value is not self.values.get(name):
            raise RecoveryError(
                f"state.{name} cannot be set inside the elastic function, as a new worker would have no such "
                "object to load its state into; give it to rc.State before, or store its state_dict()"
            )
        self.values[name] = value

    def flatten(self) -> dict[str, FlatValue]:
        """Returns every value as it is now, flattened and not copied."""
        return {name: self._flatten(name, value) for name, value in self.values.items()}

    def _flatten(self, name: str, value: object) -> FlatValue:
        if name in self._stateful:
            content = (STATEFUL, stateful.read(value), stateful.modes(value))
        else:
            content = (ORIGINAL if value is self._originals.get(name) else ASSIGNED, value, [])
        try:
            return flat_values.flatten(content)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise RecoveryError(
                f"state.{name} cannot be committed, as it cannot be pickled: {error}"
            ) from None

    def first_device(self, kind: str) -> torch.device | None:
        """Returns the first device of one kind that holds a tensor of the last commit."""
        values = self.snapshots[-1].flat.values() if self.snapshots else ()
        return next((device for value in values for _, _, device in value.specs if device.type == kind), None)

    def move_to_own_devices(self, name: str, tensors: list[Tensor], kinds: Sequence[str]) -> list[Tensor]:
        """Moves a value's tensors from the CPU to this rank's own devices of these kinds."""
        if not set(kinds) - {"cpu"}:
            return tensors
        live = self._flatten(name, self.values[name]).tensors if name in self.values else []
        usual = {tensor.device.type: tensor.device for tensor in reversed(live)}
        usual |= {kind: gpus.own_device(kind) for kind in set(kinds) - usual.keys()}
        devices = [usual[kind] for kind in kinds]
        if [tensor.device.type for tensor in live] == list(kinds):  # A model may span several GPUs.
            devices = [tensor.device for tensor in live]
        return [
            tensor if flat_values.is_sharded(tensor) else tensor.to(device)
            for tensor, device in zip(tensors, devices, strict=True)
        ]

    def capture(self, generation: int, commit: int, depth: int) -> None:
        """Adds a snapshot of the values, and keeps `depth` snapshots. It reuses the buffers of the oldest."""
        live = self.flatten()
        old: dict[str, FlatValue] = {}

        def copy() -> None:
            copies = {name: flat_values.copy_of(flat, old.get(name)) for name, flat in live.items()}
            self.snapshots.append(Snapshot(generation, commit, copies))

        try:
            while len(self.snapshots) >= depth:
                old = self.snapshots.pop(0).flat
            copy()
        except BaseException:
            if not self.snapshots:  # A signal's handler has raised, and the commit before is overwritten.
                copy()
            raise

    def restore(self, saved: dict[str, FlatValue], *, from_disk: bool = False) -> None:
        """Sets the values to the saved ones, with which they then share no memory."""
        if (missing := self._stateful - saved.keys()) and not from_disk:
            raise RecoveryError(f"this rank has state.{min(missing)}, but the one that heals it has not")
        values = dict(self.values) if from_disk else {}
        for name, flat in saved.items():
            try:
                values[name] = self._restore_value(name, flat, from_disk)
            except (RuntimeError, ValueError, KeyError) as error:
                error.add_note(
                    f"while restoring state.{name}, whose structure must be the same as when it was saved"
                )
                raise
        self.values.clear()
        self.values.update(values)

    def _restore_value(self, name: str, flat: FlatValue, from_disk: bool) -> object:
        original, is_stateful = self._originals.get(name), name in self._stateful
        must_clone = not (is_stateful and stateful.copies_on_load(original))

        def tensor(index: int) -> Tensor:
            return flat.tensors[index].clone() if must_clone else flat.tensors[index]

        with torch.no_grad():
            kind, content, modes = flat_values.unflatten(flat.treespec, tensor)
        if is_stateful != (kind == STATEFUL):
            raise RecoveryError(
                f"state.{name} has a state_dict on one side only: here, or where it comes from"
            )
        if not is_stateful:
            return stateful.restore_in_place(original, content) if kind == ORIGINAL else content
        stateful.load(original, content)
        if not from_disk:  # A checkpoint may be from a last evaluation, or for a script that has changed.
            stateful.set_modes(original, modes)
        return original


class PartitionedState:
    """All parts of one State and the count of their commits, which is what checkpoints know of it."""

    def __init__(self) -> None:
        self.main = Partition()  # The part that every rank holds.
        self.parts: dict[str, Partition] = {}  # The parts that this rank holds in this generation.
        self.number = 0  # States are numbered in the order in which they first enter an elastic function.
        self.commits = 0
        self.depth = 1  # How many commits are kept. If a set's members are one behind, all go back to theirs.
        self.sharded = False
        self.lock = threading.RLock()  # It keeps a commit from overwriting snapshots that are being saved.
        self.copy_events: list[torch.cuda.Event] = []  # They fire once the GPUs have copied the last commit.

    def record_sets(self) -> None:
        """Puts the job's process sets among the shared values, so that they follow the commits."""
        self.main.values[SETS] = list(runtime.current().sets.definitions)
