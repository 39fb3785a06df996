"""Whether a node may join, and when a job that has not started should stop waiting for more."""

from collections.abc import Collection

from reconvene.constants import DEFAULT_JOB_ID
from reconvene.errors import NODE_LOST
from reconvene.membership.directory import WARM_UP
from reconvene.membership.model import JobPolicy, Node, Outcome, Timeouts
from reconvene.membership.state import Roster
from reconvene.reasons import Code

MAJORITY_LAST_CALL = 5.0
# Outlasts the 30 s for which DNS servers commonly remember that a name did not exist.
MINORITY_LAST_CALL = 35.0


def last_call(present: int, policy: JobPolicy, timeouts: Timeouts) -> float:
    """How long after the latest arrival a job with at least its minimum is founded."""
    if present >= policy.max_nodes:
        return 0.0
    if timeouts.last_call is not None:
        return max(timeouts.last_call, WARM_UP)  # A job that already runs needs that long to knock.
    return MAJORITY_LAST_CALL if 2 * present > policy.max_nodes else MINORITY_LAST_CALL


def disagreement(ours: Node, our_policy: JobPolicy, theirs: Node, their_policy: JobPolicy) -> str | None:
    if (ours.rank is None) != (theirs.rank is None):
        static, dynamic = (theirs, ours) if ours.rank is None else (ours, theirs)
        return f"nodes disagree on --rdzv-backend: {static.name} has static, {dynamic.name} has c10d"
    if our_policy.node_counts != their_policy.node_counts:
        return f"{ours.name} and {theirs.name} differ in --world-sizes or in --nproc-per-node"
    if our_policy.nnodes != their_policy.nnodes:
        return (
            f"nodes disagree on --nnodes: {ours.name} has {our_policy.nnodes}, "
            f"{theirs.name} has {their_policy.nnodes}"
        )
    return None


def another_job(ours: Node, policy: JobPolicy, commands: Collection[str], theirs: Node) -> str | None:
    """Jobs that were given no id are told apart by what they run."""
    if policy.job_id != DEFAULT_JOB_ID or theirs.command in commands:
        return None
    return (
        f"{ours.name} already runs a job at this endpoint, and {theirs.name} came with "
        "another command; give each job its own --rdzv-id"
    )


def is_rerun(present: Collection[Node], policy: JobPolicy, finished: Roster) -> bool:
    """Whether those who come after a success mean to run the job again, and are not just late for it."""
    if len(present) >= policy.max_nodes or all(node.command not in finished.commands for node in present):
        return True
    saw_the_end = {entry.node.host for entry in finished.entries}
    return len(present) >= len(finished.entries) and any(node.host in saw_the_end for node in present)


def superseded(veteran: Node, newcomer: Node) -> Outcome:
    reason = f"{veteran.name} was cut off from its job, and {newcomer.name} has come with another"
    return Outcome(NODE_LOST, Code.TEXT(text=reason))


def rank_clash(holder: Node, newcomer: Node) -> str:
    return (
        f"{holder.name} and {newcomer.name} both claim --node-rank={holder.rank}; "
        "give each node its own, and each job its own --rdzv-id"
    )


def loopback_clash(confined_host: str, outsider: str) -> str:
    return (
        f"{confined_host} was given a loopback endpoint, which keeps its job on that machine, and {outsider} "
        f"came from another; give every node an address of {confined_host} that all can reach"
    )


def etcd_on_loopback(confined_host: str, outsider: str) -> str:
    return (
        f"{confined_host} reaches etcd by loopback, so {outsider} cannot learn its address; give "
        f"{confined_host} an address of etcd that is on the nodes' network, or --local-addr"
    )
