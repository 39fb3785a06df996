"""Who gives way when two nodes meet."""

from reconvene.membership import admission
from reconvene.membership.consensus import Ledger
from reconvene.membership.context import Context
from reconvene.membership.messages import Hello
from reconvene.membership.state import JobState, Standing


def should_follow(context: Context, in_office: bool, hello: Hello) -> bool:
    """With no run, whoever we were sent to. In a run, a voter in office or earlier in the succession."""
    ledger, us = context.ledger, context.node.id
    if not hello.coordinates or hello.id == us:
        return False
    if not ledger.run:
        return True
    if hello.standing.run != ledger.run or hello.id not in ledger.voters or in_office:
        return False
    return hello.standing.in_office or hello.id == next(id for id in ledger.voters if id in (hello.id, us))


def should_yield(context: Context, in_office: bool, hello: Hello) -> bool:
    """To another run, if it is of the same job and outranks ours. An arbiter's record says that better."""
    if context.ledger.policy.uses_etcd:
        return False
    if not hello.job_state or not hello.standing.outranks(context.ledger.standing(in_office)):
        return False
    policy, roster = hello.job_state.policy, hello.job_state.unpack_roster()
    other = roster.entries[0].node
    return not (
        admission.disagreement(other, policy, context.node, context.own_policy)
        or admission.another_job(other, policy, roster.commands, context.node)
    )


def job_state_for(ledger: Ledger, caller: Standing) -> JobState | None:
    """Ours, for a caller who is behind or in another run."""
    needs_it = caller.run and (caller.run != ledger.run or caller.number < ledger.number)
    return ledger.job_state if needs_it else None


def is_news(context: Context, job_state: JobState) -> bool:
    ledger = context.ledger
    if ledger.run:
        return job_state.run == ledger.run and job_state.number > ledger.number
    # The founder may have died before it could tell us.
    return any(entry.node.id == context.node.id for entry in job_state.unpack_roster().entries)
