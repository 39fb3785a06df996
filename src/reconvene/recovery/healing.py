"""Brings every rank of a new generation to one commit: from memory, from a checkpoint, or from the script."""

import secrets
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import torch.distributed as dist

from reconvene import log
from reconvene.console import say
from reconvene.recovery import flat_values, healing_report, stateful, transfer
from reconvene.recovery.data.position import LoaderPosition
from reconvene.recovery.errors import CheckpointError, Interrupted, RecoveryError
from reconvene.recovery.frozen_base import ShardSums
from reconvene.recovery.healing_report import Origin
from reconvene.recovery.members import Member
from reconvene.recovery.memory import choice, loading
from reconvene.recovery.memory.choice import HeldCommit, Holding, Seat
from reconvene.recovery.memory.commits import run_number
from reconvene.recovery.memory.files import NodeFiles
from reconvene.recovery.memory.headers import Version
from reconvene.recovery.memory.inbox import Inbox
from reconvene.recovery.memory.loading import NotWhole
from reconvene.recovery.memory.mirror_placement import Site
from reconvene.recovery.partitions import SETS
from reconvene.recovery.replication import WrongSize
from reconvene.recovery.runtime import Runtime
from reconvene.recovery.sharing import SHARED, Key, Sharing
from reconvene.recovery.state_store import StateStore

if TYPE_CHECKING:  # It is slow to load.
    from reconvene.recovery.checkpoint.checkpoints import CheckpointSummary

logger = log.get_logger(__name__)


class LiveState(NamedTuple):
    """Says that a rank's own values are the state, as it has left the elastic function and is back."""

    commit: int
    after: Version  # The values are later than this copy.
    world_size: int
    parts: tuple[str, ...]
    is_per_rank: bool
    differing: frozenset[Key]


class StateSummary(NamedTuple):
    """What one rank tells all others of its state when a generation begins."""

    member: Member
    node: str
    parts: tuple[str, ...]
    holdings: list[Holding]  # One rank of each node lists that node's records.
    live: LiveState | None
    is_fresh: bool  # Whether its values are still as the script has made them.
    structures: dict[Key, int]
    frozen_bases: dict[Key, ShardSums]
    checkpoints: "CheckpointSummary | None"
    reached: tuple[int, int, int]  # How far its node had come: a generation, a State's number and a commit.
    had_fixed_size: bool  # Whether its node remembers that the state fits only one size.
    token: str


class Healed(NamedTuple):
    """The outcome of healing."""

    restored: bool  # It is False if this is the state that the script has just made.
    token: str  # It is the same on all ranks, and new each time.
    sites: list[Site]
    serial: int  # No copy of the state anywhere has a higher one.
    stable: Version | None  # The copy that is to be kept until another is stable.
    stable_ranks: tuple[int, ...]  # Whose records of that copy this node has.
    source: Version | None  # The copy that has been loaded, if one has.
    was_per_rank: bool  # Whether that needs every rank's record.
    in_place: Version | None  # The same copy, if it fits this generation as it is.
    is_uneven: bool  # Whether the ranks' modules or optimizers differ in structure.
    had_fixed_size: bool


def heal(runtime: Runtime, state: StateStore, node: NodeFiles) -> Healed:
    """Gives every rank its values and process sets at one commit. All ranks call it together."""
    summaries: list[StateSummary] = runtime.gather(_summarize(runtime, state, node))
    runtime.members = [summary.member for summary in summaries]
    runtime.id = runtime.id or summaries[0].token
    declared = list(runtime.sets.definitions)
    state.world_size = len(summaries)
    for key, base in state.frozen_bases().items():
        base.add_up(summary.frozen_bases.get(key, {}) for summary in summaries)
    healing = _Healing(runtime, state, node, summaries)
    if checkpoints := state.checkpoints:
        writes = {part for part, ranks in healing.sharers.items() if ranks[0] == dist.get_rank()}
        checkpoints.join(runtime, state, [each.checkpoints for each in summaries if each.checkpoints], writes)
        if state.number == 0:
            runtime.update_status(folder=checkpoints.ownership.url, folder_is_finished=False)
    try:
        origin = healing.load()
    except WrongSize as wrong:
        _wait_for_size(runtime, state, wrong)
    if origin is not Origin.SCRIPT:
        _share_with_new_slots(runtime, state)
    logger.info("generation %d goes on from commit %d: %s", runtime.generation, state.commits, origin.name)
    if state.generation != runtime.generation:
        reached = max(summary.reached for summary in summaries)
        has_survivor = not all(summary.is_fresh for summary in summaries)
        healing_report.report(runtime, state, reached, origin, healing.held, healing.chosen, has_survivor)
    if runtime.communicators:
        runtime.connect_gpus(state.first_device("cuda"))
    runtime.sets.definitions = list(state.main.values[SETS])
    if origin in (Origin.CHECKPOINT, Origin.SCRIPT):
        runtime.sets.add(declared)
    runtime.make_sets_groups()
    sites = [Site(summary.node, summary.member.host) for summary in summaries]
    serials = [each.header.version.serial for summary in summaries for each in summary.holdings]
    serial = max([0, *serials, *(summary.live.after.serial for summary in summaries if summary.live)])
    restored, source = origin is not Origin.SCRIPT, healing.chosen.get(SHARED)
    return Healed(
        restored,
        summaries[0].token,
        sites,
        serial,
        healing.stable,
        choice.ranks_on(node.id, healing.held, healing.stable),
        source.version if source else None,
        bool(source and source.is_per_rank),
        healing.in_place,
        bool(healing.uneven),
        any(summary.had_fixed_size for summary in summaries),
    )


def holdings_of(runtime: Runtime, node: NodeFiles) -> list[Holding]:
    """Returns this run's records on a node, if this is the one rank that lists them."""
    if runtime.orders and node.is_shared and dist.get_rank() != min(runtime.orders.assignment.neighbours):
        return []
    ours = (each for each in node.records() if each.header.run == run_number(runtime.id))
    return [choice.holding(node.id, record) for record in ours]


def resumable_commits(holdings: Sequence[Holding], after: Sequence[Version] = ()) -> list[HeldCommit]:
    """Returns the commits that are later than these versions, and than the end of any training."""
    ended = [each.header.version for each in holdings if not each.header.is_resumable]
    last = max([Version(0, 0, 0), *ended, *after])
    return choice.by_version(each for each in holdings if each.header.version > last)


def _share_with_new_slots(runtime: Runtime, state: StateStore) -> None:
    """Gives a peer's place in a loader to the ranks that have found none of their own."""
    for name, value in state.main.values.items():
        for position in stateful.objects(value, LoaderPosition) if stateful.is_stateful(value) else ():
            has_place = runtime.gather(bool(position.saved))
            donors = [rank for rank, found in enumerate(has_place) if found]
            if donors and (needy := [rank for rank, found in enumerate(has_place) if not found]):
                place = {name: flat_values.flatten(position.saved)}
                flat = transfer.broadcast(place, donors, needy, runtime.control)[name]
                if not position.saved:
                    position.load_state_dict(flat_values.unflatten(flat.treespec, flat.tensors.__getitem__))


def _summarize(runtime: Runtime, state: StateStore, node: NodeFiles) -> StateSummary:
    held_before = dict(state.parts)
    state.find_parts()
    orders, live = runtime.orders, None
    if state.is_current:
        parts = tuple(name for name, part in state.parts.items() if held_before.get(name) is part)
        after = Version(state.generation, state.memory.serial if state.memory else 0, state.commits)
        live = LiveState(state.commits, after, state.size_at_entry, parts, state.is_per_rank, state.differing)
    if state.structures is None:
        state.note_first_digests(Sharing.RANDOM, *([Sharing.OWN] if dist.get_world_size() == 1 else []))
        state.structures = {
            (part, name): zlib.crc32(repr(state.parts[part].structure(name)).encode())
            for (part, name), sharing in state.sharings().items()
            if sharing is Sharing.REPLICATED
        }
    return StateSummary(
        runtime.me,
        node.id,
        tuple(state.parts),
        holdings_of(runtime, node),
        live,
        state.is_fresh,
        state.structures,
        {key: base.shard_sums() for key, base in state.frozen_bases().items()},
        state.checkpoints.summary(runtime, state) if state.checkpoints else None,
        orders.assignment.reached if orders else (0, 0, 0),
        bool(orders and orders.assignment.has_fixed_size),
        secrets.token_hex(8),
    )


class _Healing:
    """Finds where each part can come from, and loads it from there."""

    def __init__(
        self, runtime: Runtime, state: StateStore, node: NodeFiles, summaries: Sequence[StateSummary]
    ) -> None:
        self._runtime = runtime
        self._state = state
        self._node = node
        self._summaries = summaries
        self._inbox = Inbox(node, [each.node for each in summaries], runtime.check)
        self._lives = {each.member.rank: each.live for each in summaries if each.live}
        self.sharers: dict[str, list[int]] = {}
        for summary in summaries:
            for part in summary.parts:
                self.sharers.setdefault(part, []).append(summary.member.rank)
        self.uneven = {
            key
            for summary in summaries
            for key, structure in summary.structures.items()
            if key[0] in summary.parts
            and summaries[self.sharers[key[0]][0]].structures.get(key, structure) != structure
        }
        self.held = self._resumable_commits()
        self.chosen: dict[str, HeldCommit] = {}
        self.stable: Version | None = None
        self.in_place: Version | None = None

    def load(self) -> Origin:
        """Loads all of this rank's parts, and returns where the shared one has come from."""
        origin, loaded = Origin.MEMORY, self._load_from_memory()
        if not loaded:
            origin, loaded = Origin.LIVE, self._load_from_live_ranks()
        if not loaded and self._lives:
            origin, loaded = Origin.MEMORY, self._load_from_last_call()
        lost = [part for part in sorted(self.sharers) if part not in loaded]
        has_resumed = bool(lost) and self._recreate(lost)
        if loaded:
            return origin
        return Origin.CHECKPOINT if has_resumed else Origin.SCRIPT

    def _resumable_commits(self) -> list[HeldCommit]:
        """Returns the commits in memory that belong to this training, and that nothing has superseded."""
        holdings = [each for summary in self._summaries for each in summary.holdings]
        if not self._state.is_resumable or self._state.passes_over_memory:
            return []
        return resumable_commits(holdings, [live.after for live in self._lives.values()])

    def _load_from_memory(self, *, is_per_rank: bool = False) -> set[str]:
        state, size = self._state, len(self._summaries)
        self.chosen = chosen = choice.choose(self.held, self.sharers, size, is_per_rank=is_per_rank)
        if not chosen or self._checkpoint_is_later(chosen[SHARED]):
            self.chosen = {}
            return set()
        seats = [Seat(each.member.slot, each.node, each.parts) for each in self._summaries]
        commit = chosen[SHARED]
        self.stable = choice.to_keep(self.held, commit)
        if choice.is_in_place(chosen, seats):
            loading.load_in_place(state, self._node, commit)
            self.in_place = commit.version
        else:
            try:
                loading.Relocation(self._runtime, state, self._node, self._inbox, chosen, seats).load()
            except NotWhole as error:
                log.swallowed(error)
                self.stable = None
                return self._load_from_memory(is_per_rank=True)
        state.commits = commit.version.commit
        state.uses_randomness |= any(each.header.uses_randomness for each in commit.holdings)
        return set(chosen)

    def _load_from_last_call(self) -> set[str]:
        """Goes back into the call before, since a rank's own values were lost after that had returned."""
        after = min(live.after for live in self._lives.values())
        holdings = (each for summary in self._summaries for each in summary.holdings)
        self.held = choice.by_version(each for each in holdings if each.header.version <= after)
        loaded = self._load_from_memory(is_per_rank=True)
        self.in_place = None  # That record says that the training has ended.
        return loaded

    def _checkpoint_is_later(self, commit: HeldCommit) -> bool:
        """Tells whether the folder has overtaken memory, as it does if the mirrors are slow."""
        checkpoints = self._state.checkpoints
        saved = checkpoints.saved_commit if checkpoints else 0
        return commit.version.commit < saved

    def _load_from_live_ranks(self) -> set[str]:
        """Gives new workers the values of those that have come back to the elastic function."""
        state, lives, size = self._state, self._lives, len(self._summaries)
        is_unchanged = len(lives) == size and all(live.world_size == size for live in lives.values())
        if not lives or (not is_unchanged and any(live.is_per_rank for live in lives.values())):
            return set()
        state.commits = max(live.commit for live in lives.values())
        self.stable = self._end_of_last_call()  # A death may yet go back to it.
        unequal = frozenset().union(*(live.differing for live in lives.values()))
        were_compared, loaded = all(live.world_size > 1 for live in lives.values()), set()
        for part, ranks in sorted(self.sharers.items()):
            if donors := [rank for rank in ranks if rank in lives and part in lives[rank].parts]:
                generators = {key for key, how in state.sharings().items() if how is Sharing.RANDOM}
                self._share(part, donors, keep=generators & unequal if were_compared else generators)
                loaded.add(part)
        return loaded

    def _end_of_last_call(self) -> Version | None:
        """Returns the commit after which the live ranks have returned, unless another has followed."""
        headers = [each.header for summary in self._summaries for each in summary.holdings]
        # A record that was listed too early, or a mirror, does not say that the training has ended.
        newest = max(headers, key=lambda header: (header.version, not header.is_resumable), default=None)
        if newest is None or newest.is_resumable:
            return None
        return newest.version if all(live.after == newest.version for live in self._lives.values()) else None

    def _recreate(self, lost: list[str]) -> bool:
        """Takes lost parts from a checkpoint, else from the script. Tells whether a checkpoint was found."""
        runtime, state = self._runtime, self._state
        ours = {name: part for name, part in state.parts.items() if name in lost}
        if SHARED in lost:
            state.record_sets()
        if state.needs_memory:
            raise RecoveryError("it is no longer whole in the nodes' memory")
        if state.is_frameworks:  # It has made the ranks as equal as they are meant to be.
            return False
        checkpoint, origins = (
            state.checkpoints.resume(runtime, state, ours) if state.checkpoints else (None, {})
        )
        if SHARED in lost and checkpoint:
            state.commits, state.is_fresh = checkpoint.commit, False
        elif SHARED in lost and not all(summary.is_fresh for summary in self._summaries):
            wait_for_restart(runtime)
        for part in ours:
            first, origin = self.sharers[part][0], origins.get(part)
            is_behind = checkpoint is not None and (origin is None or origin.commit != checkpoint.commit)
            if part != SHARED and dist.get_rank() == first and (SHARED not in lost or is_behind):
                folder = state.checkpoints.reporter.saves.folder if state.checkpoints else ""
                where = f"checkpoint {folder}/{origin.name}" if origin else "its first values"
                say(f"no member of {part} has survived, so its state starts again from {where}")
        for part in sorted(ours.keys() - origins.keys()):
            own = {key for key, sharing in state.sharings().items() if not sharing.starts_as_rank_0s}
            was_fresh = state.is_fresh
            if part == SHARED and not state.private_files:
                healing_report.report_replaced_values(runtime, state)
            self._share(part, self.sharers[part][:1], keep=own | self.uneven)
            state.is_fresh = was_fresh
        return checkpoint is not None

    def _share(self, part: str, donors: list[int], keep: set[Key]) -> None:
        """Gives a part's other ranks the donors' live values, except those that they `keep`."""
        state, rank = self._state, dist.get_rank()
        needy = [each for each in self.sharers[part] if each not in donors]
        if not needy or rank not in self.sharers[part]:
            return
        if rank in donors:
            state.record_sets()
        values = (
            {k: v for k, v in state.flatten().items() if k[0] == part and k not in keep}
            if rank in donors
            else {}
        )
        values = transfer.broadcast(values, donors, needy, self._runtime.control, self._inbox)
        if rank in needy:
            state.restore(values, [part], keep)


def _wait_for_size(runtime: Runtime, state: StateStore, wrong: WrongSize) -> NoReturn:
    """Has the job go back to the size that the state needs."""
    if not runtime.agent:
        raise CheckpointError(f"the state needs {wrong.size} workers, as {wrong.reason}") from None
    state.require_size(wrong.size, wrong.reason)
    runtime.agent.wait_for_end()
    raise Interrupted from None


def wait_for_restart(runtime: Runtime) -> NoReturn:
    """Has all workers started again, which is no failure. Only the script can make trained values new."""
    assert runtime.agent
    runtime.update_status(needs_restart=True)
    runtime.agent.wait_for_end()
    raise Interrupted
