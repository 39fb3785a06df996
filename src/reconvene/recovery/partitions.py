"""The parts of a State: one that all ranks share, and one for each process set."""

import collections
import contextlib
import pickle
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from reconvene._compat import deepspeed, torchdata
from reconvene.recovery import engine_values, flat_values, gpus, prepared, random_states, sharing, stateful
from reconvene.recovery.data import seeds
from reconvene.recovery.errors import FatalRecoveryError, RecoveryError
from reconvene.recovery.flat_values import FlatValue
from reconvene.recovery.flattening import Flattener
from reconvene.recovery.pickles.allowlist import Allowlist
from reconvene.recovery.pickles.opcodes import MalformedPickle
from reconvene.recovery.pickles.verifier import UnsafePickle
from reconvene.recovery.sharding import selection, zero
from reconvene.recovery.sharding.layouts import LayoutError
from reconvene.recovery.sharding.resharding import WholeValue
from reconvene.recovery.sharing import Sharing

# Checkpoints hold all four of these strings.
SETS = "_process_sets"  # The value in the shared part that lists the process sets.
STATEFUL = "stateful"  # A value that is restored by loading state into it.
ORIGINAL = "original"  # A plain value that is still the object that the script gave at first.
ASSIGNED = "assigned"  # A plain value that the elastic function has assigned.
SCALER = "_scaler"  # The value that is the GradScaler of accelerate's optimizers.


class Partition:
    """One part of a State: named values that are committed, healed and saved together."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.wrappers: dict[str, Any] = {}
        """The script's own objects, for the values that are kept unwrapped."""
        self.sealed = False
        """Whether an elastic function is running, which a new worker enters with only the earlier values."""
        self.allowlist: Allowlist | None = None
        """If the values go into checkpoints, what a resume would accept."""
        self._stateful: set[str] = set()
        self._originals: dict[str, object] = {}
        self._generators: set[str] = set()  # They come last, as reading a new loader draws from them.
        self._flatteners: dict[str, Flattener] = collections.defaultdict(Flattener)
        self._of_engines: dict[str, object] = {}  # They are values too, which no script has named.
        self._stand_ins: dict[str, object] = {}

    def put(self, name: str, value: object) -> None:
        """Sets a value. Raises RecoveryError if the part is sealed and a stateful object is involved."""
        self._put(name, value)
        if not self.sealed:
            self._follow_engines()

    def _follow_engines(self) -> None:
        """Adds the values that each DeepSpeedEngine brings, and leaves out what is stored with an engine."""
        for name in (*self._of_engines, *self._stand_ins):
            self._flatteners.pop(name, None)
        for name in self._of_engines:
            self._stateful.discard(name)
            del self.values[name], self._originals[name]
        given = {name: value for name, value in self.values.items() if name in self._stateful}
        self._of_engines, self._stand_ins = engine_values.added_values(given), engine_values.stand_ins(given)
        for name in self._stand_ins:
            self._flatteners.pop(name, None)
        for name, value in self._of_engines.items():
            self.values[name] = self._originals[name] = value
            self._stateful.add(name)

    def _put(self, name: str, value: object) -> None:
        if value is self.wrappers.get(name, self):
            return
        given, value = value, prepared.unwrap(value)
        is_stateful = stateful.is_stateful(value)
        if not self.sealed:
            self.wrappers.pop(name, None)
            if value is not given:
                self.wrappers[name] = given
            if scaler := prepared.scaler_of(given):
                self.put(SCALER, scaler)
            stateful.check(name, value)
            torchdata.patch_loaders(seeds.preserved)
            self._originals[name] = value
            self._flatteners.pop(name, None)
            if is_stateful:
                self._stateful.add(name)
            else:
                self._stateful.discard(name)
            if random_states.is_generator(value):
                self._generators.add(name)
            else:
                self._generators.discard(name)
        elif (is_stateful or name in self._stateful) and value is not self.values.get(name):
            raise RecoveryError(
                f"state.{name} cannot be set inside the elastic function, as a new worker would have no such "
                "object to load its state into; give it to rc.State before, or store its state_dict()"
            )
        self.values[name] = value

    def committed(self, name: str) -> Any:
        """Returns a value, without what is stored with a DeepSpeedEngine. It is None if there is none."""
        return self._stand_ins.get(name, self.values.get(name))

    def sharing(self, name: str) -> Sharing:
        """Returns how a value relates to those of the same name on the other ranks."""
        value = self.committed(name)
        found = sharing.of_type(value, name in self._stateful)
        if found is Sharing.OWN and torchdata.reads_a_loader(lambda: self._flatten(name, value)):
            return Sharing.PER_RANK
        if found is not Sharing.SHARDED and sharing.may_hold_dtensors(value):
            return Sharing.SHARDED if self._flatten(name, value).shards else found
        return found

    def is_plain(self, name: str) -> bool:
        """Tells whether a value is pickled, as it has no state to load."""
        return name not in self._stateful

    def holds_groups(self) -> bool:
        """Tells whether a value is bound to this generation's process groups, so that it cannot be healed."""
        is_sharded = Sharing.SHARDED in map(self.sharing, self.values)
        return is_sharded or sharing.holds_groups(self._objects())

    def structure(self, name: str) -> object:
        """Returns what is equal on two ranks exactly if one may load the other's replicated value."""
        return sharing.structure(self.committed(name), self._objects())

    def optimizers(self) -> list[torch.optim.Optimizer]:
        """Returns the optimizers that step the parameters: under any kind of ZeRO, the inner ones."""
        found = stateful.objects(self._objects(), torch.optim.Optimizer)
        of_engines = filter(None, map(deepspeed.inner_optimizer, stateful.engines_in(self.values)))
        return list(dict.fromkeys([*map(zero.local_optimizer, found), *of_engines]))

    def check(self) -> None:
        """Raises RecoveryError if the values cannot be committed, or would not train rightly together."""
        self._follow_engines()  # The script may have changed an engine or a list since it gave them.
        self.flatten()  # It also makes FSDP2 show its shards.
        sharing.check_loaders(self._objects())

    def check_commit(self) -> None:
        """Raises RecoveryError if the script commits at a point that it could not go on from."""
        if self._of_engines:
            engine_values.refuse_accumulation(self.values)

    def _objects(self) -> dict[str, Any]:
        return {
            name: value for name, value in self.values.items() if name in self._stateful
        } | self._stand_ins

    def flatten(self) -> dict[str, FlatValue]:
        """Returns every value as it is now, flattened and not copied.

        Raises RecoveryError if one cannot be committed, or if a resume would refuse it.
        """
        names = sorted(self.values, key=self._generators.__contains__)
        for name in self._flatteners.keys() - self.values.keys():  # They would keep tensors alive.
            del self._flatteners[name]
        flats = {name: self._flatten(name, self.values[name]) for name in names}
        if self.allowlist:
            self._verify(flats, self.allowlist)
        return flats

    def _verify(self, flats: dict[str, FlatValue], allowlist: Allowlist) -> None:
        for name, flat in flats.items():
            try:
                self._flatteners[name].verify(flat, allowlist)
            except UnsafePickle as error:
                raise FatalRecoveryError(
                    f"{describe(name)} cannot be committed, as its pickle uses {error}, which a resume from "
                    f"a checkpoint would refuse; if that is safe with any arguments, {error.advice}"
                ) from None
            except MalformedPickle as error:
                raise FatalRecoveryError(
                    f"{describe(name)} cannot be committed, as {error}, which a resume from a checkpoint "
                    "would refuse; store its contents in a dict"
                ) from None

    def _flatten(self, name: str, value: object) -> FlatValue:
        flattener = self._flatteners[name]
        try:
            if name in self._stateful:
                return flattener.stateful(STATEFUL, self._stand_ins.get(name, value), self.values)
            return flattener.plain(ORIGINAL if value is self._originals.get(name) else ASSIGNED, value)
        except LayoutError as error:
            raise RecoveryError(f"state.{name} cannot be committed, as {error}") from None
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise RecoveryError(
                f"state.{name} cannot be committed, as it cannot be pickled: {error}"
            ) from None

    def select(self, name: str, whole: WholeValue) -> tuple[FlatValue, list[tuple[int, tuple[int, ...]]]]:
        """Returns empty tensors for this rank's share of a value, as `restore` takes it once they are filled.

        With them comes, for each, the number of the whole tensor that it is a part of, and its offsets there.
        """
        with _restoring(name):
            return selection.select(self.committed(name), self.values, whole)

    def _own_devices(self, name: str, kinds: Sequence[str]) -> list[torch.device]:
        """Returns this rank's device for each of a value's tensors, which are on these kinds of device."""
        live = self._flatten(name, self.values[name]).tensors if name in self.values else []
        if [tensor.device.type for tensor in live] == list(kinds):  # A model may span several GPUs.
            return [tensor.device for tensor in live]
        usual = {tensor.device.type: tensor.device for tensor in reversed(live)}
        usual |= {kind: gpus.own_device(kind) for kind in set(kinds) - usual.keys()}
        return [usual[kind] for kind in kinds]

    def restore(
        self,
        saved: dict[str, FlatValue],
        from_disk: bool = False,
        *,
        keep: Collection[str] = (),
        guard: Callable[[str], AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        """Sets the values to the saved ones, with which they then share no memory.

        Args:
            saved: Values that are laid out for this rank. Their `specs` say on which kinds of device their
                tensors belong, if not where they are.
            from_disk: Whether the script may have changed, so that values which `saved` lacks stay.
            keep: The names of values that stay as they are in any case.
            guard: Returns the block in which to unpickle the value of this name.
        """
        if (missing := self._stateful - saved.keys() - set(keep)) and not from_disk:
            raise RecoveryError(f"this rank has state.{min(missing)}, but the one that heals it has not")
        values = {name: value for name, value in self.values.items() if from_disk or name in keep}
        for name in sorted(saved, key=self._generators.__contains__):
            if name not in keep:
                with _restoring(name):
                    values[name] = self._restore_value(name, saved[name], from_disk, guard(name))
        order = [name for name in (*self.values, *values) if name in values]
        self.values.clear()
        self.values.update({name: values[name] for name in order})

    def _restore_value(
        self, name: str, flat: FlatValue, from_disk: bool, guard: AbstractContextManager[object]
    ) -> object:
        original, is_stateful = self._originals.get(name), name in self._stateful
        target = self._stand_ins.get(name, original)
        must_copy = not (is_stateful and stateful.copies_on_load(target))
        kinds = [torch.device(device).type for _, _, device in flat.specs]
        devices = self._own_devices(name, kinds) if must_copy and set(kinds) - {"cpu"} else []
        if must_copy:
            self._flatteners.pop(name, None)  # It would keep the tensors alive that are replaced now.
        wrap = selection.shard_wrapper(self.committed(name), self.values, flat)

        def tensor(number: int) -> object:
            found = flat.tensors[number]
            device = devices[number] if devices and found.is_cpu else found.device
            return wrap(number, found.to(device, copy=True) if must_copy else found)

        with torch.no_grad(), guard:
            kind, content, modes = flat_values.unflatten(flat.treespec, tensor)
        if is_stateful != (kind == STATEFUL):
            raise RecoveryError(
                f"state.{name} has a state_dict on one side only: here, or where it comes from"
            )
        if not is_stateful:
            return stateful.restore_in_place(original, content) if kind == ORIGINAL else content
        target = stateful.wrapped_as(target, content)
        stateful.load(target, content, self.values)
        if not from_disk:  # A checkpoint may be from a last evaluation, or for a script that has changed.
            stateful.set_modes(target, modes)
        return original


def describe(name: str) -> str:
    """Returns the words for a value in an error."""
    return "a process set's rule" if name == SETS else f"state.{name}"


@contextlib.contextmanager
def _restoring(name: str) -> Iterator[None]:
    """Has an error name the value that was being restored."""
    try:
        yield
    except LayoutError as error:
        raise RecoveryError(f"state.{name} cannot be restored, as {error}") from None
    except FatalRecoveryError:  # It has named the value itself.
        raise
    except (RuntimeError, ValueError, KeyError) as error:
        error.add_note(f"while restoring state.{name}, whose structure must be the same as when it was saved")
        raise
