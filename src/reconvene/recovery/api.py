"""The names that `import reconvene as rc` offers."""

from reconvene.recovery.errors import RecoveryError
from reconvene.recovery.loader import ElasticLoader
from reconvene.recovery.loop import elastic
from reconvene.recovery.members import Member
from reconvene.recovery.process_sets import ProcessSet
from reconvene.recovery.runtime import generation, init, slot
from reconvene.recovery.state import State

__all__ = [
    "ElasticLoader",
    "Member",
    "ProcessSet",
    "RecoveryError",
    "State",
    "elastic",
    "generation",
    "init",
    "slot",
]
