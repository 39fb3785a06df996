"""What a job keeps at an arbiter such as etcd, and the one operation on it: compare and swap."""

from reconvene.membership.model import Value
from reconvene.membership.state import JobState


class Office(Value, frozen=True):
    """Who coordinates. It lapses after the job's `silence`, unless its holder keeps asking."""

    id: str
    host: str
    port: int
    run: str
    enough: bool
    """Those who follow it are the job's minimum."""
    confined: bool = False
    address: str = ""
    """The driver fills it in."""


class Record(Value, frozen=True):
    """The latest job state of the latest run. It outlasts the job."""

    job_state: JobState
    age: float
    address: str = ""
    """Of its writer, which the driver fills in. A roster of one host has no other."""


class Books(Value, frozen=True):
    office: Office | None = None
    record: Record | None = None
    revisions: tuple[int, int] = (-1, -1)
    """Of those two. The default matches nothing."""

    def lacks(self, record: Record) -> bool:
        """Not if another run has taken its place."""
        ours, theirs = record.job_state, self.record.job_state if self.record else None
        return theirs is None or (theirs.run == ours.run and theirs.number < ours.number)


class Swap(Value, frozen=True):
    """If the books are still as seen, write what is given. The answer is the books as they are then."""

    seen: Books
    office: Office | None = None
    record: Record | None = None
    renews: bool = False
    """The asker holds the office, or is taking it."""


class Unavailable(Value, frozen=True):
    """The swap may or may not have happened."""

    reason: str
    denied: bool = False
    """Our certificate, user or password is at fault, so waiting will not help."""


Answer = Books | Unavailable
