"""What a new node's worker does for its healing while the job still trains without it."""

import os
from collections.abc import Iterable

from torch import nn

from reconvene.recovery import runtime, stateful
from reconvene.recovery.committing import first_step_adds
from reconvene.recovery.memory import inbox, worker_memory


def take_memory_for(values: Iterable[object]) -> None:
    """Takes the pages for this worker's share of the modules and optimizers among a State's values.

    New pages can cost more time than a fast link needs to fill them, and all ranks would wait for that.
    """
    if not (runtime.is_started() and runtime.current().has_placeholder_group):
        return
    files = worker_memory.of(runtime.current()).files
    if any(file.size for file in files.own):
        return
    objects = [each for value in filter(stateful.is_stateful, values) for each in stateful.objects(value)]
    held = {each for module in stateful.objects(objects, nn.Module) for each in module.parameters()}
    size = sum(each.nbytes for each in held if type(each) is nn.Parameter)  # Not lazy ones, nor DTensors.
    size += sum(first_step_adds(each)[0] for each in objects)
    inbox.prepare(files, size // int(os.environ["LOCAL_WORLD_SIZE"]))
