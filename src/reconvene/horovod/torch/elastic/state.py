"""`TorchState`, and the handlers that save, restore and synchronise what it holds."""

import io
from collections.abc import Iterable
from typing import Any

import cloudpickle
import torch

from reconvene.horovod.common.elastic import ObjectState
from reconvene.horovod.common.process_sets import global_process_set
from reconvene.horovod.core import world
from reconvene.horovod.torch import basics, data_movement
from reconvene.horovod.torch.elastic.sampler import ElasticSampler
from reconvene.horovod.torch.functions import broadcast_object
from reconvene.recovery import gpus, healing, stateful
from reconvene.recovery.partitions import Partition


class StateHandler:
    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        raise NotImplementedError

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()


class StateDictHandler(StateHandler):
    """For anything with a `state_dict`. It saves into reused buffers, and streams tensors to its peers."""

    def __init__(self, value: Any) -> None:
        self.set_value(value)

    def set_value(self, value: Any) -> None:
        self._part = Partition()
        self._part.put("value", value)
        super().set_value(value)

    def save(self) -> None:
        self._part.capture(0, 0, depth=1)

    def restore(self) -> None:
        self._part.restore(self._part.snapshots[-1].records)

    def sync(self) -> None:
        here = world.current()
        (donor,) = here.in_torch([data_movement.real_root(0, global_process_set)])
        if is_donor := here.me.rank == donor:
            self.save()
        source = healing.Source([member.rank for member in here.members], [donor])
        healing.share(self._part, source, here.run, 0, up_to_date=is_donor)


class SamplerStateHandler(StateDictHandler):
    def sync(self) -> None:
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
    return _registry


def set_handler_registry(registry: Registry) -> None:
    global _registry
    _registry = registry


class TorchState(ObjectState):
    """Each keyword becomes an attribute. Making it is the first save."""

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        values = {"model": model, "optimizer": optimizer, **kwargs}
        handlers = {name: handler for name, value in values.items() if (handler := _handler_for(value))}
        vars(self).update({name: values.pop(name) for name in handlers}, _handlers=handlers)
        self._handlers: dict[str, StateHandler]
        super().__init__(_broadcast_to_own_device, basics.rank, **values)

    def save(self) -> None:
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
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
    if basics.rank() == data_movement.real_root(0, global_process_set):
        torch.save(values, file := io.BytesIO(), pickle_module=cloudpickle)
        broadcast_object(file.getvalue())
        return values

    def place(storage: torch.UntypedStorage, location: str) -> object:
        return storage.to(device=gpus.own_device(torch.device(location).type))

    return torch.load(io.BytesIO(broadcast_object(None)), map_location=place, weights_only=False)  # type: ignore[arg-type]


def _handler_for(value: object) -> StateHandler | None:
    for kind, handler in _registry:
        if isinstance(value, kind):
            return handler(value)
    # A scheduler, say. A copy of it would steer a copy of the optimizer.
    has_state = stateful.is_stateful(value) and hasattr(value, "state_dict")
    return StateDictHandler(value) if has_state else None
