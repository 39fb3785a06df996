"""Whether a node may join, and when a job that has not started should stop waiting for more."""

from reconvene.membership.messages import Join
from reconvene.membership.model import DEFAULT_JOB_ID, Terms, Timings

MAJORITY_LAST_CALL = 5.0
# Outlasts the 30 s for which DNS servers commonly remember that a name did not exist.
MINORITY_LAST_CALL = 35.0


def last_call(present: int, terms: Terms, timings: Timings) -> float:
    """How long after the latest arrival a job with at least its minimum is founded."""
    if present >= terms.max_nodes:
        return 0.0
    if timings.last_call is not None:
        return timings.last_call
    return MAJORITY_LAST_CALL if 2 * present > terms.max_nodes else MINORITY_LAST_CALL


def disagreement(founder: Join, newcomer: Join) -> str | None:
    ours, theirs = founder.node, newcomer.node
    if (ours.rank is None) != (theirs.rank is None):
        static, dynamic = (theirs, ours) if ours.rank is None else (ours, theirs)
        return f"nodes disagree on --rdzv-backend: {static.name} has static, {dynamic.name} has c10d"
    if founder.terms.nnodes != newcomer.terms.nnodes:
        return (
            f"nodes disagree on --nnodes: {ours.name} has {founder.terms.nnodes}, "
            f"{theirs.name} has {newcomer.terms.nnodes}"
        )
    return None


def another_job(founder: Join, newcomer: Join, commands: set[str]) -> str | None:
    """Jobs that were given no id are told apart by what they run."""
    if founder.terms.job_id != DEFAULT_JOB_ID or newcomer.node.command in commands:
        return None
    return (
        f"{founder.node.name} already runs a job at this endpoint, and {newcomer.node.name} came with "
        "another command; give each job its own --rdzv-id"
    )


def rank_clash(holder: Join, newcomer: Join) -> str:
    return (
        f"{holder.node.name} and {newcomer.node.name} both claim --node-rank={holder.node.rank}; "
        "give each node its own, and each job its own --rdzv-id"
    )
