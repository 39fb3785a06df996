"""Commits a State during one entry of its elastic function, as far as host memory has room for that."""

import torch
import torch.distributed as dist

from reconvene._compat import deepspeed
from reconvene.console import say
from reconvene.ipc.worker_protocol import MIRROR_FILES, OWN_FILES, MirrorStage, StableCommit
from reconvene.recovery import replication
from reconvene.recovery.errors import RecoveryError
from reconvene.recovery.flat_values import FlatValue
from reconvene.recovery.healing import Healed
from reconvene.recovery.memory import limits, record_layout
from reconvene.recovery.memory.commits import Commits, Position
from reconvene.recovery.memory.files import NodeFiles
from reconvene.recovery.memory.limits import Demand
from reconvene.recovery.memory.mirror_placement import mirror_holders, ranks_held
from reconvene.recovery.memory.mirroring import Mirroring
from reconvene.recovery.memory.shard_exchange import undividable
from reconvene.recovery.memory.worker_memory import WorkerMemory
from reconvene.recovery.runtime import Runtime
from reconvene.recovery.sharding import zero
from reconvene.recovery.sharing import Key, Sharing
from reconvene.recovery.state_store import StateStore
from reconvene.worker import heartbeat


class Committer:
    """Makes the commits that follow one healing, and has them mirrored."""

    def __init__(self, runtime: Runtime, state: StateStore, node: NodeFiles, healed: Healed) -> None:
        self._runtime = runtime
        self._state = state
        self._healed = healed
        self._mirroring: Mirroring | None = None
        rank, size = dist.get_rank(), dist.get_world_size()
        self._has_rounds = bool(runtime.agent) and size > 1 and not state.private_files
        self._holders = mirror_holders(healed.sites) if self._has_rounds else {}
        # Two files take turns. Rounds keep a stable commit, and while they mirror, the next one too.
        copies = OWN_FILES if self._holders else 3 if self._has_rounds else 2
        local = [each for each, site in enumerate(healed.sites) if site.node == node.id]
        position = Position(
            runtime.id,
            runtime.generation,
            runtime.slot,
            rank,
            size,
            local.index(rank),
            len(local),
            copies,
            state.is_resumable,
        )
        self._commits = Commits(state, node, position, healed.serial)

    def begin(self, memory: WorkerMemory) -> None:
        """Makes the healed state the commit to come back to, and starts the rounds. All ranks call it."""
        state, healed, commits = self._state, self._healed, self._commits
        ranks = ranks_held(healed.sites, self._holders, healed.sites[commits.position.rank])
        self._report(MirrorStage.HEALED, healed.stable_ranks, healed.was_per_rank, ranks)
        if healed.in_place:
            state.note_differing(state.differing | self._undividable(), state.sharings())
            commits.keep_only(healed.stable, healed.in_place)
            state.keeps_commits = True  # As on the other ranks, or they would start the rounds alone.
        else:
            self._commit_on_all_ranks()
        if not self._has_rounds:  # Nothing would ever let the entry's commit go, and it would keep one file.
            commits.stable = commits.wanted = None
        if not (self._holders and state.is_per_rank):  # Only then does the state wait for its first mirror.
            self._report(MirrorStage.MIRRORED, ranks, state.is_per_rank)
        state.memory = commits if state.keeps_commits else None
        heartbeat.note_commit(self._runtime.generation, state.number, state.commits)
        if self._has_rounds and state.keeps_commits:
            self._mirroring = memory.start_mirroring(
                self._runtime, state, commits, healed.sites, self._holders
            )

    def commit(self) -> None:
        """Copies the state, and tells the agent of the commit."""
        state = self._state
        if self._mirroring and self._mirroring.error:
            raise self._mirroring.error
        for part in state.parts.values():
            part.check_commit()
        state.record_sets()
        if state.checkpoints and not state.keeps_commits:
            state.flatten()  # It names a value that a resume would refuse.
        if state.keeps_commits and (trouble := self._write()):
            self._give_up(f"rank {dist.get_rank()} no longer keeps its commits in memory: {trouble}")
            # Its old commits must not outrank a save that the agent has yet to hear of.
            if state.has_checkpoints:
                self._commits.end_training()
            self.close()
        heartbeat.note_commit(self._runtime.generation, state.number, state.commits)

    def hand_over(self, is_leaving: bool) -> None:
        """Brings the last commit of the nodes that leave to those that stay. All ranks call it."""
        self._commits.flush()
        if self._mirroring:
            self._mirroring.hand_over(is_leaving)

    def end_training(self) -> None:
        """Ends the rounds and the commits, once every rank has finished the elastic function."""
        self._commits.end_training()
        if self._mirroring:
            self._mirroring.join()

    def close(self) -> None:
        """Ends the rounds, and lets the last commit arrive."""
        if self._mirroring:
            self._mirroring.close()
        self._commits.close()

    def _report(
        self, stage: MirrorStage, ranks: tuple[int, ...], is_per_rank: bool, to_come: tuple[int, ...] = ()
    ) -> None:
        """Tells the agent whose records of the stable commit this node has."""
        stable = StableCommit(self._runtime.generation, stage, ranks, is_per_rank, to_come)
        self._runtime.update_status(stable_commit=stable)

    def _commit_on_all_ranks(self) -> None:
        """Checks which values differ and whether there is room, and then commits on all ranks or none."""
        runtime, state, commits = self._runtime, self._state, self._commits
        state.record_sets()
        values, sharings = state.flatten(), state.sharings()
        compared = [
            key for key in values if sharings[key] is not Sharing.SHARDED and dist.get_world_size() > 1
        ]
        digests = {key: replication.digest(values[key]) for key in compared}
        answers = runtime.gather((digests, tuple(state.parts), self._demand(values, sharings)))
        all_digests, parts, demands = zip(*answers, strict=True)
        state.diverged = frozenset()
        state.note_differing(replication.differing(all_digests, parts) | self._undividable(), sharings)
        # Every rank has loaded by now. What it was read from stays until all have made the next commit.
        commits.keep_only(self._healed.stable, self._healed.source)
        trouble = limits.shortage(demands, self._holders, commits.position.copies, MIRROR_FILES)
        state.keeps_commits = True
        if not trouble:
            trouble = self._write()
            commits.flush()
            trouble = next(filter(None, runtime.gather(trouble)), "")
        if trouble:
            commits.keep_only(None, None)
            self._give_up(f"the commits do not fit in memory: {trouble}" if dist.get_rank() == 0 else "")
        else:
            commits.keep_only(self._healed.stable if self._holders else commits.latest, commits.latest)

    def _undividable(self) -> set[Key]:
        """Returns the sharded values that fix the job's size. Only a job that has had such a size looks.

        Otherwise new workers would free the size, and the job would try another one again and again.
        """
        return undividable(self._state, self._runtime.control) if self._healed.had_fixed_size else set()

    def _write(self) -> str:
        """Commits, or returns why there is no room for that."""
        try:
            with self._state.lock:
                self._commits.write()
        except OSError as error:
            return str(error.strerror)
        except RecoveryError as error:
            if not self._state.is_frameworks:  # Its script has not asked for commits, and can do without.
                raise
            return str(error)
        return ""

    def _give_up(self, news: str) -> None:
        state = self._state
        state.keeps_commits, state.memory = False, None
        self._runtime.update_status(can_heal=False, saves_at_stop=state.has_checkpoints)
        if news:
            start = (
                "the last checkpoint"
                if state.has_checkpoints
                else "the start, as checkpoint_to is not called"
            )
            say(f"{news}. After a failure all workers go back to {start}")

    def _demand(self, values: dict[Key, FlatValue], sharings: dict[Key, Sharing]) -> Demand:
        """Returns the memory that this worker's commits will take, once its optimizers have made a step."""
        state, position = self._state, self._commits.position
        own, sliced, to_come = 0, 0, 0
        for (part, name), value in values.items():
            size = len(value.treespec) + sum(tensor.nbytes for tensor in value.tensors)
            grown, on_cpu = first_step_adds(state.parts[part].committed(name))
            size, to_come = size + grown, to_come + on_cpu
            is_replica = sharings[part, name] is Sharing.REPLICATED and position.world_size > 1
            if is_replica and record_layout.is_worth_slicing((part, name), size):
                sliced += size // position.workers
            else:
                own += size
        staged = own + (sliced * position.workers if position.rank == 0 else 0) if state.checkpoints else 0
        node = self._commits.node
        taken = sum(file.size for file in (*node.own, *node.mirrors))
        host = self._healed.sites[position.rank].host
        return Demand(host, own, sliced, to_come + staged, taken, limits.free_memory())


def first_step_adds(value: object) -> tuple[int, int]:
    """Estimates the bytes of an optimizer's or engine's future state, and with gradients those on the CPU."""
    is_engine = deepspeed.is_engine(value)
    optimizer = deepspeed.inner_optimizer(value) if is_engine else value
    if (
        not isinstance(optimizer, torch.optim.Optimizer)
        or (optimizer := zero.local_optimizer(optimizer)).state
    ):
        return 0, 0
    groups = optimizer.param_groups
    if is_engine:
        groups = [groups[each.group] | {"params": [each.tensor]} for each in deepspeed.masters(value)]
    state = on_cpu = 0
    for group in groups:
        is_sgd = isinstance(optimizer, torch.optim.SGD)
        copies = int(bool(group.get("momentum"))) if is_sgd else 2
        for parameter in filter(lambda each: each.requires_grad, group["params"]):
            local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
            state += copies * local.nbytes
            on_cpu += (copies + 1) * local.nbytes if local.is_cpu else 0
    return state, on_cpu
