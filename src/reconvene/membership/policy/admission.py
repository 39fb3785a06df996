"""Whether a node may join, whether the nodes are enough, and when a new job stops waiting for more."""

from collections.abc import Collection

from reconvene.constants import DEFAULT_JOB_ID
from reconvene.membership.consensus import Acceptor
from reconvene.membership.directory import WARM_UP
from reconvene.membership.members import MemberList
from reconvene.membership.model import JobPolicy, Node, Timeouts
from reconvene.membership.policy import subsets
from reconvene.reasons import Code, Reason

MAJORITY_LAST_CALL = 5.0
MINORITY_LAST_CALL = 35.0  # DNS servers commonly remember for 30 s that a name did not exist.


def min_nodes(acceptor: Acceptor) -> int:
    """Returns the fewest nodes that the job may have."""
    withdrawn = acceptor.job_state.bookkeeping.withdrawn_nodes if acceptor.job_state else 0
    return max(acceptor.policy.min_nodes - withdrawn, min(acceptor.policy.node_counts, default=1))


def is_enough(acceptor: Acceptor, nodes: Collection[Node], *, to_start: bool = False, size: int = 0) -> bool:
    """Tells whether the job can run on these nodes, or with `to_start`, whether it can begin on them.

    With `size`, some of them must have exactly that many workers.
    """
    policy = acceptor.policy
    if len(nodes) < min_nodes(acceptor) or (size and not _can_make(nodes, size, acceptor)):
        return False
    slots = max(policy.min_slots, policy.start_slots) if to_start else policy.min_slots
    return not slots or sum(node.workers for node in nodes) >= slots


def _can_make(nodes: Collection[Node], size: int, acceptor: Acceptor) -> bool:
    policy, workers = acceptor.policy, [node.workers for node in nodes]
    if policy.min_workers:
        return sum(sorted(workers)[-policy.max_nodes :]) >= size
    return subsets.adding_up_to(workers, size, range(min_nodes(acceptor), policy.max_nodes + 1)) is not None


def last_call(present: int, policy: JobPolicy, timeouts: Timeouts) -> float:
    """Returns how long after the latest arrival a job starts that has at least its minimum."""
    if present >= policy.max_nodes:
        return 0.0
    if timeouts.last_call is not None:
        return max(timeouts.last_call, WARM_UP)  # A job that already runs needs that long to register.
    return MAJORITY_LAST_CALL if 2 * present > policy.max_nodes else MINORITY_LAST_CALL


def disagreement(ours: Node, our_policy: JobPolicy, theirs: Node, their_policy: JobPolicy) -> Reason | None:
    """Returns the flag in which two nodes differ, if it is one that must be the same."""
    if (ours.rank is None) != (theirs.rank is None):
        static, dynamic = (theirs, ours) if ours.rank is None else (ours, theirs)
        return Code.BACKENDS_DIFFER(static=static.name, dynamic=dynamic.name)
    if our_policy.node_counts != their_policy.node_counts:
        return Code.WORLD_SIZES_DIFFER(node=ours.name, other=theirs.name)
    if (nnodes := our_policy.nnodes) != (other_nnodes := their_policy.nnodes):
        return Code.NNODES_DIFFER(node=ours.name, nnodes=nnodes, other=theirs.name, other_nnodes=other_nnodes)
    return None


def another_job(ours: Node, policy: JobPolicy, commands: Collection[str], theirs: Node) -> Reason | None:
    """Returns why a node belongs to another job, if so. Jobs without an id differ by what they run."""
    if policy.job_id != DEFAULT_JOB_ID or theirs.command in commands:
        return None
    return Code.COMMANDS_DIFFER(node=ours.name, other=theirs.name)


def is_rerun(present: Collection[Node], policy: JobPolicy, finished: MemberList) -> bool:
    """Tells whether those who come after a success mean to run the job again, and are not just late."""
    if len(present) >= policy.max_nodes or all(node.command not in finished.commands for node in present):
        return True
    saw_the_end = {member.node.host for member in finished.members}
    return len(present) >= len(finished.members) and any(node.host in saw_the_end for node in present)
