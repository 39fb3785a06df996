"""Brings every rank of a new generation to one commit."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from reconvene.console import say
from reconvene.ipc.worker_protocol import Rollback
from reconvene.recovery.flat_values import FlatValue, forms_of
from reconvene.recovery.members import Member
from reconvene.recovery.partitions import Partition, Snapshot
from reconvene.recovery.runtime import Runtime
from reconvene.recovery.state import EVERYONE, SETS, StateStore

if TYPE_CHECKING:
    from reconvene.recovery.checkpoint import checkpoints

# Our messages must not match any that the user has left pending.
TAG = 0x7EC0
MAX_IN_FLIGHT = 64


class Offer(NamedTuple):
    member: Member
    versions: dict[str, list[tuple[int, int]]]
    """The generation and commit of each snapshot of each part that it shares."""
    saving: "checkpoints.Offer | None"
    reached: tuple[int, int, int]
    """How far its node had come, as in `Place`."""
    token: str


@dataclass
class Source:
    """Where one part comes from."""

    sharers: list[int]
    donors: list[int]
    """Empty if no one holds it."""
    commit: int = 0


class Healed(NamedTuple):
    restored: bool
    """False if this is the state that the script has just made."""
    token: str
    """The same on all ranks, and new each time."""


def choose_sources(offers: Sequence[Offer]) -> dict[str, Source]:
    """The highest commit that every part has. What an evicted rank holds of an older generation loses."""
    holders: dict[str, dict[int, list[int]]] = {}
    sources = {}
    for name in sorted({name for offer in offers for name in offer.versions}):
        sharers = [offer for offer in offers if name in offer.versions]
        held = [(*version, offer.member.rank) for offer in sharers for version in offer.versions[name]]
        sources[name] = Source([offer.member.rank for offer in sharers], [])
        latest = max(held, default=(0,))[0]
        for generation, commit, rank in held:
            if generation == latest:
                holders.setdefault(name, {}).setdefault(commit, []).append(rank)
    common = set.intersection(*map(set, holders.values())) if holders else set()
    for name, by_commit in holders.items():
        sources[name].commit = commit = max(common or by_commit)
        sources[name].donors = by_commit[commit]
    return sources


def heal(run: Runtime, state_store: StateStore, *, is_current: bool) -> Healed:
    """`is_current` if this rank has just captured its state, and so has nothing to roll back."""
    state_store.find_parts()
    offers: list[Offer] = run.gather(_offer(run, state_store))
    run.members = [offer.member for offer in offers]
    run.id = run.id or offers[0].token
    sources = choose_sources(offers)
    state_store.depth = 2 if len(sources) > 1 else 1
    restored = bool(sources[EVERYONE].donors)
    state_store.commits = sources[EVERYONE].commit if restored else state_store.commits
    lacking = [name for name, source in sources.items() if not source.donors]
    _say_if_commits_differ(sources)
    declared = list(run.sets.definitions)

    resumed = False
    if checkpoints := state_store.checkpoints:
        writes = {name for name, source in sources.items() if source.sharers[0] == dist.get_rank()}
        checkpoints.join(run, state_store, [offer.saving for offer in offers if offer.saving], writes)
        if state_store.number == 0:
            run.update_status(folder=checkpoints.ownership.url, folder_is_finished=False)
    if lacking and not (state_store.sharded and is_current):
        resumed = _make_up_for(lacking, sources, run, state_store, announce=restored)
    for name, part in () if state_store.sharded else state_store.parts.items():
        made_here = name in lacking and dist.get_rank() in sources[name].donors
        share(
            part,
            sources[name],
            run,
            state_store.commits,
            up_to_date=made_here or (is_current and name not in lacking),
        )

    if state_store.generation != run.generation:
        _say_if_gone_back(run, state_store, max(offer.reached for offer in offers), restored, resumed)
    run.connect_gpus(state_store.main.first_device("cuda"))
    run.sets.definitions = list(state_store.main.values[SETS])
    run.sets.add(() if restored else declared)
    run.sets.make_groups(run.members)
    return Healed(restored or resumed, offers[0].token)


def _offer(run: Runtime, state_store: StateStore) -> Offer:
    versions = {
        name: [(s.generation, s.commit) for s in part.snapshots] for name, part in state_store.parts.items()
    }
    saving = state_store.checkpoints.offer(run, state_store) if state_store.checkpoints else None
    generation, number, commit = run.orders.assignment.reached if run.orders else (0, 0, 0)
    return Offer(run.me, versions, saving, (generation, number, commit), secrets.token_hex(8))


def _say_if_gone_back(
    run: Runtime, state_store: StateStore, reached: tuple[int, int, int], restored: bool, resumed: bool
) -> None:
    _, number, commit = reached
    if restored:
        # One commit is what a worker can be ahead of its peers when it dies.
        has_lost_work = number == state_store.number and commit > state_store.commits + 1
        reason = "the workers that were further did not survive"
    else:
        is_done_again = number > state_store.number == 0 and not resumed
        has_lost_work = is_done_again or (number == state_store.number and commit > state_store.commits)
        cause = "no worker that held the state is left"
        if state_store.sharded:
            cause = "no worker can heal a sharded state"
        elif number:
            cause = "all workers have started again, as the failure was not in the first elastic function"
        place, checkpoints = run.orders and run.orders.assignment, state_store.checkpoints
        if place and place.folder_is_finished and checkpoints and place.folder != checkpoints.ownership.url:
            reason = "that training had finished and is saved, and the script now names another folder"
        elif resumed:
            reason = f"{cause}, so the job resumes from its latest checkpoint"
        elif checkpoints:
            reason = f"{cause}, and there is no checkpoint yet"
        else:
            reason = f"{cause}, and the script does not call checkpoint_to"
    if has_lost_work:
        run.update_status(rollback=Rollback(run.generation, commit, state_store.commits, reason))


def _say_if_commits_differ(sources: dict[str, Source]) -> None:
    held = {name or "the shared state": source.commit for name, source in sources.items() if source.donors}
    if dist.get_rank() == 0 and len(set(held.values())) > 1:
        listed = ", ".join(f"{name} at {commit}" for name, commit in held.items())
        say(f"the process sets have no commit in common; going on with {listed}")


def _make_up_for(
    lacking: list[str], sources: dict[str, Source], run: Runtime, state_store: StateStore, *, announce: bool
) -> bool:
    """A part that no one holds comes from the last checkpoint, or else from its first rank's script."""
    for name in lacking:
        sources[name].donors = sources[name].sharers[:1]
    ours = {
        name: part
        for name, part in state_store.parts.items()
        if name in lacking and (state_store.sharded or dist.get_rank() in sources[name].donors)
    }
    if EVERYONE in lacking:
        state_store.note_sets()
    checkpoint, origins = state_store.checkpoints.resume(run, ours) if state_store.checkpoints else (None, {})
    if checkpoint and EVERYONE in lacking:
        state_store.commits = checkpoint.commit
    for name in lacking:
        sources[name].commit = state_store.commits
    for name, part in ours.items():
        origin = origins.get(name)
        is_behind = checkpoint is not None and (origin is None or origin.commit != checkpoint.commit)
        if name != EVERYONE and dist.get_rank() in sources[name].donors and (announce or is_behind):
            folder = state_store.checkpoints.reporter.saves.folder if state_store.checkpoints else ""
            where = f"checkpoint {folder}/{origin.name}" if origin else "its first values"
            say(f"no member of {name} has survived, so its state starts again from {where}")
        if not state_store.sharded:
            part.capture(run.generation, state_store.commits, depth=1)
    return checkpoint is not None


def share(part: Partition, source: Source, run: Runtime, commit: int, *, up_to_date: bool) -> None:
    """Each round doubles the ranks that have it. A rank keeps its snapshot until it has all of the new."""
    rank, donors = dist.get_rank(), list(source.donors)
    needy = [each for each in source.sharers if each not in source.donors]
    records = next((s.records for s in part.snapshots[::-1] if s.commit == source.commit), {})
    up_to_date = up_to_date and rank in donors and part.snapshots[-1].records is records
    while needy:
        served, needy = needy[: len(donors)], needy[len(donors) :]
        if rank in served:
            records = _receive(donors[served.index(rank)], run, part)
        elif rank in donors[: len(served)]:
            _send(records, served[donors.index(rank)], run)
        donors += served
    part.snapshots[:] = [Snapshot(run.generation, commit, records)]
    if not up_to_date:
        part.restore(records)


def _send(records: dict[str, FlatValue], target: int, run: Runtime) -> None:
    outline = {
        name: (
            record.skeleton,
            [(tensor.shape, tensor.dtype, tensor.device.type) for tensor in record.tensors],
        )
        for name, record in records.items()
    }
    dist.send_object_list([outline], target, run.control, device=torch.device("cpu"))
    tensors = (tensor for record in records.values() for tensor in record.tensors if tensor.numel())
    _complete(dist.isend(_bytes_of(tensor.cpu()), target, run.control, TAG) for tensor in tensors)


def _receive(donor: int, run: Runtime, part: Partition) -> dict[str, FlatValue]:
    box: list[dict[str, tuple[bytes, list[tuple[torch.Size, torch.dtype, str]]]]] = [{}]
    dist.recv_object_list(box, donor, run.control, device=torch.device("cpu"))
    records = {}
    for name, (skeleton, outlines) in box[0].items():
        tensors = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype, _ in outlines]
        _complete(
            dist.irecv(_bytes_of(tensor), donor, run.control, TAG) for tensor in tensors if tensor.numel()
        )
        tensors = part.move_to_own_devices(name, tensors, [kind for *_, kind in outlines])
        records[name] = FlatValue(skeleton, tensors, forms_of(tensors))
    return records


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def _complete(transfers: Iterable[dist.Work | None]) -> None:
    pending: list[dist.Work] = []
    for transfer in filter(None, transfers):
        pending.append(transfer)
        if len(pending) >= MAX_IN_FLIGHT:
            pending.pop(0).wait()
    for transfer in pending:
        transfer.wait()
