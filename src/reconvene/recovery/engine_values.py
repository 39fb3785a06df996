"""Says which values of a State stand for a DeepSpeedEngine, so that all of it is stored, and only once."""

from collections.abc import Collection, Mapping
from typing import Any

from reconvene._compat import deepspeed
from reconvene.recovery import flat_values, stateful
from reconvene.recovery.errors import FatalRecoveryError
from reconvene.recovery.frozen_base import FrozenBase
from reconvene.recovery.sharding import engine_modules


class StoredWithEngine:
    """Takes the place of an engine's module, optimizer or scheduler that a script has given beside it."""

    def state_dict(self) -> None:
        """Returns nothing, as the engine has it all."""

    def load_state_dict(self, _: object) -> None:
        """Loads nothing."""


def added_values(values: Mapping[str, object]) -> dict[str, Any]:
    """Returns the module of each engine among these values, and any frozen base, by name."""
    added: dict[str, object] = {}
    for path, engine in flat_values.leaves(dict(values), deepspeed.engine_class()):
        name = ".".join(map(str, path))
        added[f"{name}.module"] = engine.module
        if frozen := engine_modules.left_out(engine):
            added[f"{name}.base"] = FrozenBase(frozen)
    return added


def stand_ins(values: Mapping[str, object]) -> dict[str, object]:
    """Returns what is committed in place of the values that are or hold a member of one of their engines."""
    members = {id(each) for engine in stateful.engines_in(values) for each in deepspeed.members(engine)}
    return {
        name: _without(value, members)
        for name, value in values.items()
        if any(id(deepspeed.unwrapped(each)) in members for each in stateful.objects(value))
    }


def _without(value: object, members: Collection[int]) -> object:
    if isinstance(value, dict):
        return {key: _without(item, members) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without(item, members) for item in value]
    return StoredWithEngine() if id(deepspeed.unwrapped(value)) in members else value


def refuse_accumulation(values: Mapping[str, object]) -> None:
    """Raises RecoveryError if an engine has gradients that a commit would lose."""
    if any(map(deepspeed.is_accumulating, stateful.engines_in(values))):
        raise FatalRecoveryError(
            "state.commit() was called while a DeepSpeedEngine accumulates gradients, which a commit does "
            "not hold; commit only after an engine.step() that has changed engine.global_steps"
        )
