"""Reads and loads the module of a DeepSpeedEngine, with no collective.

Its state has the keys and whole shapes that it has without DeepSpeed, less a PEFT model's frozen base.
"""

import copy
import sys
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from reconvene._compat import deepspeed
from reconvene._compat.torch.fsdp1 import FlatRange
from reconvene.recovery import frozen_base
from reconvene.recovery.sharding import engines, layouts
from reconvene.recovery.sharding.layouts import Blocks, LayoutError


def engine_of(module: nn.Module, known: Iterable[Any]) -> Any:
    """Returns the engine that this module is read through, or None if it is an ordinary module.

    Raises:
        LayoutError: DeepSpeed trains the module or a part of it, and it is not that of a known engine.
    """
    if engine := next((each for each in known if each.module is module), None):
        engines.check(engine)
        return engine if deepspeed.has_partitions(module) or left_out(engine) else None
    if deepspeed.engine_class() and (
        any(map(deepspeed.is_engine, module.modules())) or any(map(deepspeed.is_managed, module.parameters()))
    ):
        raise LayoutError("a DeepSpeedEngine trains it or a part of it; give the State that engine instead")
    return None


def left_out(engine: Any) -> dict[str, nn.Parameter]:
    """Returns the parameters of a PEFT model's frozen base, which the script loads again."""
    frozen = frozen_base.parameters(engine.module) if "peft" in sys.modules else {}
    # One that was trained before it was frozen keeps its master. torch's own optimizers list frozen ones too.
    masters = deepspeed.masters(engine) if frozen and deepspeed.is_optimizer(engine.optimizer) else ()
    trained = {id(each) for master in masters for each in master.parameters}
    return {name: each for name, each in frozen.items() if id(each) not in trained}


def _entries(engine: Any) -> dict[str, Any]:
    """Returns the module's state_dict, with its partitioned parameters themselves."""
    state: dict[str, Any] = engine.module.state_dict(keep_vars=True)
    frozen = set(map(id, left_out(engine).values()))
    omitted = {key for key, each in state.items() if id(each) in frozen}
    omitted |= {key for key, each in state.items() if _is_partitioned(each) and 0 in _range(each).shape}
    for key in list(state) if omitted else ():
        # A quantized weight has its scales under keys that begin with its own.
        if any(key.rsplit(".", cuts)[0] in omitted for cuts in range(3)):
            del state[key]
    listed = set(map(id, state.values()))
    for name, each in engine.module.named_parameters():
        if _is_partitioned(each) and each.requires_grad and id(each) not in listed and name not in omitted:
            raise LayoutError(f"its state_dict changes or omits {name}, which ZeRO-3 has partitioned")
    return state


def _is_partitioned(value: object) -> bool:
    return isinstance(value, Tensor) and deepspeed.is_partitioned(value)


_range = deepspeed.partition_range


def _blocks(parameter: Tensor) -> Blocks:
    return layouts.split(_range(parameter), deepspeed.partition(parameter).detach())


def read(engine: Any) -> dict[str, Any]:
    """Returns the state of an engine's module, with views of this rank's blocks of partitioned parameters."""
    state = _entries(engine)
    blocks = {id(each): _blocks(each) for each in filter(_is_partitioned, state.values())}
    state.update({key: blocks[id(each)] for key, each in state.items() if id(each) in blocks})
    return state


def ranges_by_key(engine: Any) -> dict[str, FlatRange]:
    """Returns the range that this rank has of each partitioned parameter in the module's state."""
    return {key: _range(each) for key, each in _entries(engine).items() if _is_partitioned(each)}


def load(engine: Any, saved: dict[str, Any]) -> None:
    """Copies a result of `read` into an engine's module."""
    entries, rest, is_stale = _entries(engine), copy.copy(saved), False
    if different := saved.keys() ^ entries.keys():
        raise LayoutError(f"it has {min(different)} on one side only: here, or where it was saved")
    for key, live in entries.items():
        if _is_partitioned(live):
            local = deepspeed.partition(live)
            before = local.clone() if deepspeed.is_gathered(live) and not is_stale else None
            layouts.copy_blocks(_blocks(live), rest.pop(key))
            is_stale |= before is not None and not before.equal(local)
    engine.module.load_state_dict(rest, strict=False)
    if is_stale:
        deepspeed.release_parameters(engine)
