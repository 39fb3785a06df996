"""A job at one moment, as `reconvene status` shows it and as Prometheus reads it."""

from types import SimpleNamespace

from msgspec import Struct

from reconvene.diagnosis.events import NodeRanks
from reconvene.diagnosis.overview import CheckpointStatus, FailureCost, JobPhase, Overview
from reconvene.membership.stack_groups import StackGroup


class Spare(Struct, frozen=True):
    """A node that waits for a place in the job."""

    host: str
    pid: int


class JobStatus(Overview, frozen=True):
    """A job at one moment. `reconvene status --json` prints these fields."""

    job: str
    script: str
    host: str
    pid: int
    """The host and pid are those of the agent that answers."""
    nnodes: str
    generation: int
    restarts: int
    max_restarts: int
    members: tuple[NodeRanks, ...]
    spares: tuple[Spare, ...]
    """While the job forms, these are all the nodes that have come."""
    waiting_for: str
    stacks: tuple[StackGroup, ...] | None = None
    odd_ranks: tuple[int, ...] = ()
    endpoint: str = ""
    dashboard: str = ""
    """This is the dashboard's address with its secret, or empty if none is served."""


def metrics(job: JobStatus, *, is_running: bool) -> bytes:
    """Returns the status in Prometheus's text format. Anyone may read it, so it has no text of the job's."""
    # Slow to load, and seldom needed.
    from prometheus_client import generate_latest
    from prometheus_client.core import CounterMetricFamily as Counter
    from prometheus_client.core import GaugeMetricFamily as Gauge

    saves = job.checkpoints or CheckpointStatus("", None, None, "")
    cost = job.failure_cost or FailureCost(False, None, None, None, None)
    table = [
        (Gauge, "running", "1 while a generation runs.", is_running),
        (Gauge, "stalled", "1 while it runs without progress.", job.state is JobPhase.STALLED),
        (Gauge, "generation", "The latest generation's number.", job.generation),
        (Gauge, "nodes", "Nodes in the job.", len(job.members)),
        (Gauge, "workers", "Workers in the job.", sum(each.workers for each in job.members)),
        (Gauge, "spares", "Nodes that wait for a place.", len(job.spares) if job.members else 0),
        (Gauge, "straggling", "1 while a rank is a straggler.", bool(job.straggler)),
        (Gauge, "goodput_ratio", "The useful share of the run time.", job.goodput),
        (Gauge, "step", "The present step.", job.step),
        (Gauge, "steps_per_second", "The rate over the last minute.", job.steps_per_second),
        (Gauge, "progress_age_seconds", "The time since the last progress.", job.seconds_since_progress),
        (Gauge, "failure_cost_seconds", "What a worker's failure would cost now.", cost.seconds),
        (Gauge, "unsaved_steps", "What the loss of all nodes would cost now.", cost.unsaved_steps),
        (Gauge, "checkpoint_commit", "The commit of the last good save.", saves.commit),
        (Gauge, "checkpoint_age_seconds", "The time since the last good save.", saves.seconds_ago),
        (Gauge, "checkpoint_failing", "1 while saves fail or are held up.", bool(saves.error)),
        (Counter, "restarts", "Restarts and recoveries that were counted.", job.restarts),
        (Counter, "lost_seconds", "The time that is known not to have been useful.", job.seconds_lost),
    ]
    state = Gauge("reconvene_state", "1 for the state that the job is in.", labels=["state"])
    for phase in JobPhase:
        state.add_metric([phase.value], float(job.state is phase))
    time = Gauge("reconvene_time_seconds", "What the run time has gone to.", labels=["kind"])
    for kind, seconds in job.time.items():
        time.add_metric([kind.value], seconds)
    families: list[Counter | Gauge] = [state, time]
    for family_type, name, meaning, value in table:
        families.append(family := family_type(f"reconvene_{name}", meaning))
        if value is not None:
            family.add_metric([], float(value))
    return generate_latest(SimpleNamespace(collect=lambda: families))  # Any collector will do as a registry.
