"""A job at one moment, as `reconvene status` shows it and as Prometheus reads it."""

from types import SimpleNamespace

from msgspec import Struct

from reconvene.diagnosis.events import NodeRanks
from reconvene.membership.stack_groups import StackGroup


class Spare(Struct, frozen=True):
    """A node that waits for a place in the job."""

    host: str
    pid: int


class LastFailure(Struct, frozen=True):
    """The job's latest failure."""

    reason: str
    seconds_ago: float


class CheckpointStatus(Struct, frozen=True):
    """The last good save in the job's folder, and what has gone wrong since."""

    folder: str
    commit: int | None
    seconds_ago: float | None
    error: str


class JobStatus(Struct, frozen=True):
    """A job at one moment. `reconvene status --json` prints these fields."""

    job: str
    script: str
    host: str
    pid: int
    """The host and pid are those of the agent that answers."""
    state: str
    """It is one of forming, running, stalled, paused, recovering and ending."""
    seconds: float
    nnodes: str
    generation: int
    restarts: int
    max_restarts: int
    members: tuple[NodeRanks, ...]
    spares: tuple[Spare, ...]
    """While the job forms, these are all the nodes that have come."""
    waiting_for: str
    straggler: str
    last_failure: LastFailure | None
    seconds_lost: float
    goodput: float | None
    checkpoints: CheckpointStatus | None = None
    stacks: tuple[StackGroup, ...] | None = None
    odd_ranks: tuple[int, ...] = ()
    endpoint: str = ""
    dashboard: str = ""
    """This is the dashboard's address with its secret, or empty if none is served."""
    stall: str = ""
    """While the job is stalled, this says because of which rank or link."""


def metrics(snapshot: JobStatus) -> bytes:
    """Returns the status in Prometheus's text format. Anyone may read it, so it has numbers and no labels."""
    # Slow to load, and seldom needed.
    from prometheus_client import generate_latest
    from prometheus_client.core import CounterMetricFamily as Counter
    from prometheus_client.core import GaugeMetricFamily as Gauge

    saves = snapshot.checkpoints or CheckpointStatus("", None, None, "")
    table = [
        (Gauge, "running", "1 while a generation runs.", snapshot.state in ("running", "stalled")),
        (Gauge, "stalled", "1 while it runs without progress.", snapshot.state == "stalled"),
        (Gauge, "generation", "The latest generation's number.", snapshot.generation),
        (Gauge, "nodes", "Nodes in the job.", len(snapshot.members)),
        (Gauge, "workers", "Workers in the job.", sum(each.workers for each in snapshot.members)),
        (Gauge, "spares", "Nodes that wait for a place.", len(snapshot.spares)),
        (Gauge, "straggling", "1 while a rank is a straggler.", bool(snapshot.straggler)),
        (Gauge, "goodput_ratio", "The share of the time that was not lost.", snapshot.goodput),
        (Gauge, "checkpoint_commit", "The commit of the last good save.", saves.commit),
        (Gauge, "checkpoint_age_seconds", "The time since the last good save.", saves.seconds_ago),
        (Gauge, "checkpoint_failing", "1 while saves fail or are held up.", bool(saves.error)),
        (Counter, "restarts", "Restarts and recoveries that were counted.", snapshot.restarts),
        (
            Counter,
            "lost_seconds",
            "Time lost to failures, stalls and changes of members.",
            snapshot.seconds_lost,
        ),
    ]
    families = []
    for kind, name, meaning, value in table:
        families.append(family := kind(f"reconvene_{name}", meaning))
        if value is not None:
            family.add_metric([], float(value))
    return generate_latest(SimpleNamespace(collect=lambda: families))  # Any collector will do as a registry.
