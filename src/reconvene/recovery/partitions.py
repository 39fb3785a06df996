"""Named values that are committed together, with their last commits."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from reconvene.recovery import flat_values, gpus, stateful
from reconvene.recovery.errors import RecoveryError
from reconvene.recovery.flat_values import FlatValue
from reconvene.recovery.makeup import makeup

# What a value was when it was taken apart. Checkpoints hold these.
STATEFUL = "stateful"
ORIGINAL = "original"
ASSIGNED = "assigned"


@dataclass
class Snapshot:
    generation: int
    commit: int
    records: dict[str, FlatValue]


class Partition:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.snapshots: list[Snapshot] = []
        """The latest is last."""
        self.sealed = False
        """An elastic function is running, which a new worker enters with only what was there before."""
        self._stateful: set[str] = set()
        self._originals: dict[str, object] = {}
        self._known: dict[str, tuple[list[object], FlatValue]] = {}

    def put(self, name: str, value: object) -> None:
        is_stateful = stateful.is_stateful(value)
        if not self.sealed:
            stateful.check(name, value)
            self._originals[name] = value
            (self._stateful.add if is_stateful else self._stateful.discard)(name)
        elif (is_stateful or name in self._stateful) and value is not self.values.get(name):
            raise RecoveryError(
                f"state.{name} cannot be set inside the elastic function, as a new worker would have no such "
                "object to load its state into; give it to rc.State before, or store its state_dict()"
            )
        self.values[name] = value

    def delete(self, name: str) -> None:
        self.put(name, None)
        del self.values[name]

    def take_apart(self) -> dict[str, FlatValue]:
        return {name: self._taken_apart(name, value) for name, value in self.values.items()}

    def _taken_apart(self, name: str, value: object) -> FlatValue:
        now = makeup(value)
        if now and name in self._known and self._known[name][0] == now:
            return self._known[name][1]
        kind = ORIGINAL if value is self._originals.get(name) else ASSIGNED
        content = (
            (STATEFUL, stateful.read(value), stateful.modes(value))
            if name in self._stateful
            else (kind, value, [])
        )
        try:
            record = flat_values.take_apart(content)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise RecoveryError(
                f"state.{name} cannot be committed, as it cannot be pickled: {error}"
            ) from None
        if now:
            self._known[name] = (now, record)
        return record

    def first_device(self, kind: str) -> torch.device | None:
        """Returns the first device of one kind that holds a tensor of the last commit."""
        held = (
            form[2]
            for each in self.snapshots[-1:]
            for record in each.records.values()
            for form in record.forms
        )
        return next((device for device in held if device.type == kind), None)

    def move_to_own_devices(self, name: str, tensors: list[Tensor], kinds: Sequence[str]) -> list[Tensor]:
        """Moves a value's tensors from the CPU to this rank's own devices of these kinds."""
        if not set(kinds) - {"cpu"}:
            return tensors
        live = self._taken_apart(name, self.values[name]).tensors if name in self.values else []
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
        live = self.take_apart()
        old: dict[str, FlatValue] = {}

        def copy() -> None:
            copies = {name: flat_values.copy_of(record, old.get(name)) for name, record in live.items()}
            self.snapshots.append(Snapshot(generation, commit, copies))

        try:
            while len(self.snapshots) >= depth:
                old = self.snapshots.pop(0).records
            copy()
        except BaseException:
            if not self.snapshots:  # A signal's handler has raised, and the commit before is overwritten.
                copy()
            raise

    def restore(self, saved: dict[str, FlatValue], *, from_disk: bool = False) -> None:
        """Nothing of `saved` is shared with the result."""
        if (missing := self._stateful - saved.keys()) and not from_disk:
            raise RecoveryError(f"this rank has state.{min(missing)}, but the one that heals it has not")
        self._known.clear()
        values = dict(self.values) if from_disk else {}
        for name, record in saved.items():
            try:
                values[name] = self._restored(name, record, from_disk)
            except (RuntimeError, ValueError, KeyError) as error:
                error.add_note(
                    f"while restoring state.{name}, whose structure must be the same as when it was saved"
                )
                raise
        self.values.clear()
        self.values.update(values)

    def _restored(self, name: str, record: FlatValue, from_disk: bool) -> object:
        original, is_stateful = self._originals.get(name), name in self._stateful
        copying = not is_stateful or stateful.keeps_what_it_loads(original)

        def tensor(index: int) -> Tensor:
            return record.tensors[index].clone() if copying else record.tensors[index]

        with torch.no_grad():
            kind, content, modes = flat_values.put_together(record.skeleton, tensor)
        if is_stateful != (kind == STATEFUL):
            raise RecoveryError(
                f"state.{name} has a state_dict on one side only: here, or where it comes from"
            )
        if is_stateful:
            stateful.load(original, content)
            # Not from a checkpoint, which may be from a last evaluation, or for a script that has changed.
            stateful.set_modes(original, [] if from_disk else modes)
            return original
        return stateful.refill(original, content) if kind == ORIGINAL else content
