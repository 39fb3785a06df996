"""Times checkpoints. Usage: checkpoints_worker.py hold|tensors FOLDER. Prints lines of `NAME SECONDS`."""

import itertools
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import reconvene as rc

ROUNDS = 7
MEGABYTES = (40, 400)
folders = (Path(sys.argv[2], str(number)) for number in itertools.count())


def weights(tensors: int, megabytes: int) -> dict[str, torch.Tensor]:
    return {f"layer{number}": torch.rand(megabytes * 250_000 // tensors) for number in range(tensors)}


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def hold() -> dict[str, list[float]]:
    """Returns for how long starting a save keeps the training thread, in turns with torch's."""
    model = torch.nn.ParameterDict(weights(100, 400))
    state, folder = rc.State(model=model), next(folders)
    state.checkpoint_to(folder, every_commits=2, keep=1)
    times: dict[str, list[float]] = {"ours": [], "torch": []}

    @rc.elastic
    def train(state: rc.State) -> None:
        for _ in range(ROUNDS):
            plain, saving = timed(state.commit), timed(state.commit)
            times["ours"].append(saving - plain)
            while [path.name for path in folder.glob("*commit-*")] != [f"commit-{state.commits:09}"]:
                time.sleep(0.01)
            began = time.perf_counter()
            future = dcp.async_save(model.state_dict(), checkpoint_id=(theirs := next(folders)))
            times["torch"].append(time.perf_counter() - began)
            future.result()
            shutil.rmtree(theirs)

    train(state)
    return times


def save_and_load(values: dict[str, torch.Tensor]) -> float:
    """Returns the time from the end of an elastic function to its return, plus that of a resume."""
    folder, marks = next(folders), []

    @rc.elastic
    def save(state: rc.State) -> None:
        state.commit()
        marks.append(time.perf_counter())

    saving, loading = (rc.State(model=torch.nn.ParameterDict(values)) for _ in range(2))
    for state in (saving, loading):
        state.checkpoint_to(folder)
    save(saving)
    rc.elastic(lambda _: marks.append(time.perf_counter()))(loading)
    shutil.rmtree(folder)
    return marks[1] - marks[0]


def tensors() -> dict[str, list[float]]:
    times: dict[str, list[float]] = {}
    for megabytes, _, count in itertools.product(MEGABYTES, range(ROUNDS), (100, 10_000)):
        times.setdefault(f"{megabytes}/{count}", []).append(save_and_load(weights(count, megabytes)))
    return times


rc.init()
for name, seconds in {"hold": hold, "tensors": tensors}[sys.argv[1]]().items():
    print(name, statistics.median(seconds))
