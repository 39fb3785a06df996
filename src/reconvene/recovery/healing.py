"""Brings every rank of a new generation to one commit, by streaming it from the ranks that hold it."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from reconvene import log
from reconvene.console import say
from reconvene.ipc.worker_protocol import Rollback
from reconvene.recovery.flat_values import FlatValue, specs_of
from reconvene.recovery.members import Member
from reconvene.recovery.partitions import SETS, SHARED, Partition, Snapshot
from reconvene.recovery.runtime import Runtime
from reconvene.recovery.state import StateStore

if TYPE_CHECKING:  # It is slow to load.
    from reconvene.recovery.checkpoint.checkpoints import CheckpointSummary

logger = log.get_logger(__name__)

TAG = 0x7EC0  # Our messages must not match any that the user has left pending.
MAX_IN_FLIGHT = 64


class StateSummary(NamedTuple):
    """What one rank tells all others of its state when a generation begins."""

    member: Member
    versions: dict[str, list[tuple[int, int]]]  # Each part's snapshots, as their generation and commit.
    checkpoints: "CheckpointSummary | None"
    reached: tuple[int, int, int]  # How far its node had come: a generation, a State's number and a commit.
    token: str


@dataclass
class PartSource:
    """The ranks that need one part, and those that hold the commit to which it is healed, if any do."""

    sharers: list[int]
    donors: list[int]
    commit: int = 0


class Healed(NamedTuple):
    """The outcome of healing."""

    restored: bool  # It is False if this is the state that the script has just made.
    token: str  # It is the same on all ranks, and new each time.


def choose_sources(summaries: Sequence[StateSummary]) -> dict[str, PartSource]:
    """Chooses the highest commit that every part has. An evicted rank's, of an older generation, loses."""
    holders: dict[str, dict[int, list[int]]] = {}
    sources = {}
    for name in sorted({name for summary in summaries for name in summary.versions}):
        sharers = [summary for summary in summaries if name in summary.versions]
        held = [(*version, summary.member.rank) for summary in sharers for version in summary.versions[name]]
        sources[name] = PartSource([summary.member.rank for summary in sharers], [])
        latest = max(held, default=(0,))[0]
        for generation, commit, rank in held:
            if generation == latest:
                holders.setdefault(name, {}).setdefault(commit, []).append(rank)
    common = set.intersection(*map(set, holders.values())) if holders else set()
    for name, by_commit in holders.items():
        sources[name].commit = commit = max(common or by_commit)
        sources[name].donors = by_commit[commit]
    return sources


def heal(runtime: Runtime, state: StateStore, *, is_current: bool) -> Healed:
    """Gives every rank the same commit and process sets. All ranks call it together.

    `is_current` says that this rank has just captured its state, and so has nothing to roll back.
    """
    state.find_parts()
    summaries: list[StateSummary] = runtime.gather(_summarize(runtime, state))
    runtime.members = [summary.member for summary in summaries]
    runtime.id = runtime.id or summaries[0].token
    sources = choose_sources(summaries)
    state.depth = 2 if len(sources) > 1 else 1
    restored = bool(sources[SHARED].donors)
    if restored:
        state.commits = sources[SHARED].commit
    logger.info("healing generation %d from %s", runtime.generation, sources)
    lost = [name for name, source in sources.items() if not source.donors]
    _say_if_commits_differ(sources)
    declared = list(runtime.sets.definitions)

    resumed = False
    if checkpoints := state.checkpoints:
        writes = {name for name, source in sources.items() if source.sharers[0] == dist.get_rank()}
        checkpoints.join(runtime, state, [each.checkpoints for each in summaries if each.checkpoints], writes)
        if state.number == 0:
            runtime.update_status(folder=checkpoints.ownership.url, folder_is_finished=False)
    if lost and not (state.sharded and is_current):
        resumed = _recreate(lost, sources, runtime, state, announce=restored)
    if not state.sharded:
        for name, part in state.parts.items():
            up_to_date = dist.get_rank() in sources[name].donors if name in lost else is_current
            share(part, sources[name], runtime, state.commits, up_to_date=up_to_date)

    if state.generation != runtime.generation:
        _report_lost_work(runtime, state, max(summary.reached for summary in summaries), restored, resumed)
    runtime.connect_gpus(state.main.first_device("cuda"))
    runtime.sets.definitions = list(state.main.values[SETS])
    if not restored:
        runtime.sets.add(declared)
    runtime.sets.make_groups(runtime.members)
    return Healed(restored or resumed, summaries[0].token)


def _summarize(runtime: Runtime, state: StateStore) -> StateSummary:
    versions = {
        name: [(s.generation, s.commit) for s in part.snapshots] for name, part in state.parts.items()
    }
    checkpoints = state.checkpoints.summary(runtime, state) if state.checkpoints else None
    generation, number, commit = runtime.orders.assignment.reached if runtime.orders else (0, 0, 0)
    return StateSummary(runtime.me, versions, checkpoints, (generation, number, commit), secrets.token_hex(8))


def _report_lost_work(
    runtime: Runtime, state: StateStore, reached: tuple[int, int, int], restored: bool, resumed: bool
) -> None:
    _, number, commit = reached
    if restored:
        # One commit is what a worker can be ahead of its peers when it dies.
        has_lost_work = number == state.number and commit > state.commits + 1
        reason = "the workers that were further did not survive"
    else:
        # The job was in a later elastic function, and now trains the first one again from nothing.
        is_done_again = number > state.number == 0 and not resumed
        has_lost_work = is_done_again or (number == state.number and commit > state.commits)
        cause = "no worker that held the state is left"
        if state.sharded:
            cause = "no worker can heal a sharded state"
        elif number:
            cause = "all workers have started again, as the failure was not in the first elastic function"
        job, checkpoints = runtime.orders and runtime.orders.assignment, state.checkpoints
        if job and job.folder_is_finished and checkpoints and job.folder != checkpoints.ownership.url:
            reason = "that training had finished and is saved, and the script now names another folder"
        elif resumed:
            reason = f"{cause}, so the job resumes from its latest checkpoint"
        elif checkpoints:
            reason = f"{cause}, and there is no checkpoint yet"
        else:
            reason = f"{cause}, and the script does not call checkpoint_to"
    if has_lost_work:
        runtime.update_status(rollback=Rollback(runtime.generation, commit, state.commits, reason))


def _say_if_commits_differ(sources: dict[str, PartSource]) -> None:
    held = {name or "the shared state": source.commit for name, source in sources.items() if source.donors}
    if dist.get_rank() == 0 and len(set(held.values())) > 1:
        listed = ", ".join(f"{name} at {commit}" for name, commit in held.items())
        say(f"the process sets have no commit in common; going on with {listed}")


def _recreate(
    lost: list[str], sources: dict[str, PartSource], runtime: Runtime, state: StateStore, *, announce: bool
) -> bool:
    """Takes each lost part from a checkpoint or its first rank's script. Returns whether the job resumed."""
    for name in lost:
        sources[name].donors = sources[name].sharers[:1]
    ours = {
        name: part
        for name, part in state.parts.items()
        if name in lost and (state.sharded or dist.get_rank() in sources[name].donors)
    }
    if SHARED in lost:
        state.record_sets()
    checkpoint, origins = state.checkpoints.resume(runtime, ours) if state.checkpoints else (None, {})
    if checkpoint and SHARED in lost:
        state.commits = checkpoint.commit
    for name in lost:
        sources[name].commit = state.commits
    for name, part in ours.items():
        origin = origins.get(name)
        is_behind = checkpoint is not None and (origin is None or origin.commit != checkpoint.commit)
        if name != SHARED and dist.get_rank() in sources[name].donors and (announce or is_behind):
            folder = state.checkpoints.reporter.saves.folder if state.checkpoints else ""
            where = f"checkpoint {folder}/{origin.name}" if origin else "its first values"
            say(f"no member of {name} has survived, so its state starts again from {where}")
        if not state.sharded:
            part.capture(runtime.generation, state.commits, depth=1)
    return checkpoint is not None


def share(part: Partition, source: PartSource, runtime: Runtime, commit: int, *, up_to_date: bool) -> None:
    """Sends a part from its donors to its other ranks, and restores it unless this donor is `up_to_date`.

    Each round doubles the ranks that have it. A rank keeps its snapshot until it has all of the new one.
    """
    rank, donors = dist.get_rank(), list(source.donors)
    needy = [each for each in source.sharers if each not in source.donors]
    values = next((each.flat for each in reversed(part.snapshots) if each.commit == source.commit), {})
    up_to_date = up_to_date and rank in donors and part.snapshots[-1].flat is values
    while needy:
        served, needy = needy[: len(donors)], needy[len(donors) :]
        if rank in served:
            values = _receive(donors[served.index(rank)], runtime, part)
        elif rank in donors[: len(served)]:
            _send(values, served[donors.index(rank)], runtime)
        donors += served
    part.snapshots[:] = [Snapshot(runtime.generation, commit, values)]
    if not up_to_date:
        part.restore(values)


def _send(values: dict[str, FlatValue], target: int, runtime: Runtime) -> None:
    header = {
        name: (value.treespec, [(tensor.shape, tensor.dtype, tensor.device.type) for tensor in value.tensors])
        for name, value in values.items()
    }
    dist.send_object_list([header], target, runtime.control, device=torch.device("cpu"))
    tensors = (tensor for value in values.values() for tensor in value.tensors if tensor.numel())
    _wait_for_all(dist.isend(_bytes_of(tensor.cpu()), target, runtime.control, TAG) for tensor in tensors)


def _receive(donor: int, runtime: Runtime, part: Partition) -> dict[str, FlatValue]:
    headers: list[dict[str, tuple[bytes, list[tuple[torch.Size, torch.dtype, str]]]]] = [{}]
    dist.recv_object_list(headers, donor, runtime.control, device=torch.device("cpu"))
    values = {}
    for name, (treespec, specs) in headers[0].items():
        tensors = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype, _ in specs]
        buffers = (_bytes_of(tensor) for tensor in tensors if tensor.numel())
        _wait_for_all(dist.irecv(buffer, donor, runtime.control, TAG) for buffer in buffers)
        tensors = part.move_to_own_devices(name, tensors, [kind for *_, kind in specs])
        values[name] = FlatValue(treespec, tensors, specs_of(tensors))
    return values


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def _wait_for_all(transfers: Iterable[dist.Work | None]) -> None:
    pending: list[dist.Work] = []
    for transfer in filter(None, transfers):
        pending.append(transfer)
        if len(pending) >= MAX_IN_FLIGHT:
            pending.pop(0).wait()
    for transfer in pending:
        transfer.wait()
