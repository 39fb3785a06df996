"""`TorchState`, and the handlers that save, restore and synchronise what it holds."""

import io
from collections.abc import Iterable
from typing import Any

import cloudpickle
import torch

from reconvene.horovod.common.elastic import ObjectState
from reconvene.horovod.core.world import current_world
from reconvene.horovod.torch import basics
from reconvene.horovod.torch.elastic.sampler import ElasticSampler
from reconvene.horovod.torch.functions import broadcast_object
from reconvene.recovery import flat_values, gpus, stateful, transfer
from reconvene.recovery.flat_values import FlatValue
from reconvene.recovery.partitions import Partition
from reconvene.recovery.pickles import signing


class StateHandler:
    """Saves, restores and synchronises one value of a `TorchState`. Subclass it for a type of your own."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        """Keeps a copy of the value's state."""
        raise NotImplementedError

    def restore(self) -> None:
        """Puts the saved state back into the value."""
        raise NotImplementedError

    def sync(self) -> None:
        """Makes the value equal on all ranks, as in `State.sync`."""
        raise NotImplementedError

    def set_value(self, value: Any) -> None:
        """Replaces the value, and saves the new one."""
        self.value = value
        self.save()


class StateDictHandler(StateHandler):
    """Handles anything with a `state_dict`, through recovery's own flat values."""

    def __init__(self, value: Any) -> None:
        self.set_value(value)

    def set_value(self, value: Any) -> None:
        """Replaces the value and its buffers, and saves the new one."""
        self._partition = Partition()
        self._partition.put("value", value)
        self._saved: dict[str, FlatValue] = {}
        super().set_value(value)

    def save(self) -> None:
        """Copies the `state_dict` into buffers that it reuses."""
        live = self._partition.flatten()
        self._saved = {
            name: flat_values.copy_of(value, self._saved.get(name)) for name, value in live.items()
        }

    def restore(self) -> None:
        """Loads the saved `state_dict` in place."""
        self._partition.restore(self._saved)

    def sync(self) -> None:
        """Streams the root's present tensors to its peers."""
        world = current_world()
        donor = world.members[world.root(0)].rank
        if is_donor := world.me.rank == donor:
            self.save()
        needy = [member.rank for member in world.members if member.rank != donor]
        received = transfer.broadcast(self._saved, [donor], needy, world.runtime.control)
        if not is_donor:
            self._partition.restore(received)
            self.save()


class SamplerStateHandler(StateDictHandler):
    """Handles an `ElasticSampler`."""

    def sync(self) -> None:
        """Takes the root's place in the epoch, and shares out the rest anew."""
        super().sync()
        self.value.reset()


ModelStateHandler = OptimizerStateHandler = StateDictHandler
Registry = list[tuple[type, type[StateHandler]]]
_registry: Registry = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def get_handler_registry() -> Registry:
    """Returns the pairs of a type and its handler's class. The first that fits a value is used."""
    return _registry


def set_handler_registry(registry: Registry) -> None:
    """Replaces those pairs, for the states that are made from now on."""
    global _registry
    _registry = registry


class TorchState(ObjectState):
    """A state of a model, an optimizer and any other values. Each becomes an attribute, and is saved at once.

    What has a handler or a `state_dict` is restored in place, and the rest as in `ObjectState`.
    """

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        values = {"model": model, "optimizer": optimizer, **kwargs}
        handlers = {name: handler for name, value in values.items() if (handler := _handler_for(value))}
        vars(self).update({name: values.pop(name) for name in handlers}, _handlers=handlers)
        self._handlers: dict[str, StateHandler]
        super().__init__(_broadcast_to_own_device, basics.rank, **values)

    def save(self) -> None:
        """Saves the values that have handlers, and then the plain ones."""
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        """Restores the values that have handlers, and then the plain ones."""
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        """Synchronises the values that have handlers, and then the plain ones."""
        for handler in self._handlers.values():
            handler.sync()
        super().sync()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_handlers", ()):
            self._handlers[name].set_value(value)
        super().__setattr__(name, value)

    def _not_to_copy(self) -> Iterable[object]:
        return [handler.value for handler in self._handlers.values()]


def _broadcast_to_own_device(values: dict[str, Any]) -> Any:
    """Broadcasts values. Plain pickling would put their tensors on the GPU with the root's number."""
    if basics.rank() == current_world().root(0):
        torch.save(values, file := io.BytesIO(), pickle_module=cloudpickle)
        broadcast_object(file.getvalue())
        return values

    def place(storage: torch.UntypedStorage, location: str) -> object:
        return storage.to(device=gpus.own_device(torch.device(location).type))

    file = io.BytesIO(broadcast_object(None))
    return torch.load(file, map_location=place, weights_only=signing.has_unsigned_peers())  # type: ignore[arg-type]


def _handler_for(value: object) -> StateHandler | None:
    for kind, handler in _registry:
        if isinstance(value, kind):
            return handler(value)
    # Such a value is restored in place, since a copy of a scheduler would steer a copy of the optimizer.
    has_state = stateful.is_stateful(value) and hasattr(value, "state_dict")
    return StateDictHandler(value) if has_state else None
