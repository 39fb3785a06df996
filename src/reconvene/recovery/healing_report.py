"""Says where a generation's state has come from, and what work that has cost."""

import enum
from collections.abc import Mapping, Sequence

import torch.distributed as dist

from reconvene.console import say
from reconvene.ipc.worker_protocol import Rollback
from reconvene.recovery import replication
from reconvene.recovery.memory.choice import HeldCommit
from reconvene.recovery.partitions import SETS
from reconvene.recovery.runtime import Runtime
from reconvene.recovery.sharing import SHARED
from reconvene.recovery.state_store import StateStore
from reconvene.text import count, rank_list, short_list


class Origin(enum.Enum):
    """Where the shared part of the state has come from."""

    MEMORY = enum.auto()
    LIVE = enum.auto()
    """Ranks that had left the elastic function have brought it back."""
    CHECKPOINT = enum.auto()
    SCRIPT = enum.auto()


def report(
    runtime: Runtime,
    state: StateStore,
    reached: tuple[int, int, int],
    origin: Origin,
    held: Sequence[HeldCommit],
    chosen: Mapping[str, HeldCommit],
    has_survivor: bool,
) -> None:
    """Has rank 0 say what is not plain to see, and every node that the job has gone back."""
    _, number, commit = reached
    is_same_state = number == state.number
    if chosen and dist.get_rank() == 0:
        _say_origin(chosen, max(0, commit - state.commits) if is_same_state else 0, has_survivor)
    if origin in (Origin.MEMORY, Origin.LIVE):
        # One commit is what a worker can be ahead of its peers when it dies.
        has_lost_work = is_same_state and commit > state.commits + 1
        reason = "the workers that were further did not survive"
        if chosen and held[0].version.commit > state.commits:
            reason = "that is the latest that memory holds of every rank"
    else:
        # The job was in a later elastic function, and now trains the first one again from nothing.
        is_done_again = number > state.number == 0 and origin is Origin.SCRIPT and not state.commits
        has_lost_work = is_done_again or (is_same_state and commit > state.commits)
        reason = _why_not_memory(runtime, state, _cause(state, number, held), origin)
    if has_lost_work:
        runtime.update_status(rollback=Rollback(runtime.generation, commit, state.commits, reason))


def report_replaced_values(runtime: Runtime, state: StateStore) -> None:
    """Names the plain values that the script has made unlike rank 0's, before they are replaced by those."""
    if dist.get_world_size() == 1:
        return
    plain = {name: value for name, value in state.main.flatten().items() if state.main.is_plain(name)}
    common = (name for name in plain if state.main.sharing(name).starts_as_rank_0s and name != SETS)
    first, *others = runtime.gather({name: replication.digest(plain[name]) for name in common})
    names = [f"state.{name}" for name in first if any(each.get(name) != first[name] for each in others)]
    if names and dist.get_rank() == 0:
        say(
            f"the ranks have made {short_list(names)} differently, and all begin with rank 0's; to keep each "
            "rank's own, assign it in the elastic function, if state.commits is 0"
        )


def _say_origin(chosen: Mapping[str, HeldCommit], lost: int, has_survivor: bool) -> None:
    commits = {name or "the shared state": each.version.commit for name, each in sorted(chosen.items())}
    if len(set(commits.values())) > 1:
        listed = ", ".join(f"{name} at {commit}" for name, commit in commits.items())
        say(f"the process sets have no commit in common; continuing with {listed}")
    shared = chosen[SHARED]
    at_home = {each.header.rank for each in shared.holdings if not each.is_mirror}
    mirrored = sorted({each.header.rank for each in shared.holdings} - at_home) if shared.is_per_rank else []
    if mirrored or not has_survivor:
        where = f"memory, with the mirror of {rank_list(mirrored)}" if mirrored else "memory"
        cost = f"{count(lost, 'commit')} must be made again" if lost else "no commit is lost"
        say(f"continuing from commit {shared.version.commit} in {where}; {cost}")


def _cause(state: StateStore, number: int, held: Sequence[HeldCommit]) -> str:
    if not state.keeps_commits:
        return "the commits do not fit in memory"
    if number:
        first = "training" if state.is_frameworks else "elastic function"
        return f"all workers have started again, as the failure was not in the first {first}"
    if state.is_frameworks and state.private_files:
        return "this training makes no commits"
    if state.passes_over_memory:
        return "the last whole commit in memory is older"
    if not held:
        return "no node's memory holds the state"
    if any(commit.is_whole and commit.has(SHARED) for commit in held):
        return "the last whole commit in memory is older"
    present = {each.header.rank for commit in held for each in commit.holdings}
    if missing := sorted(set(range(held[0].world_size)) - present):
        return f"the state of {rank_list(missing)} is lost together with its mirror"
    return "memory holds no commit of every rank"


def _why_not_memory(runtime: Runtime, state: StateStore, cause: str, origin: Origin) -> str:
    job, checkpoints = runtime.orders and runtime.orders.assignment, state.checkpoints
    if job and job.folder_is_finished and checkpoints and job.folder != checkpoints.ownership.url:
        return "that training had finished and is saved, and the script now names another directory"
    if origin is Origin.CHECKPOINT or (state.is_frameworks and state.commits):
        return f"{cause}, so the job resumes from its latest checkpoint"
    if state.has_checkpoints:
        return f"{cause}, and there is no checkpoint yet"
    return f"{cause}, and the script does not call checkpoint_to"
