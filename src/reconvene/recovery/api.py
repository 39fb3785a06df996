"""The names of recovery that `import reconvene as rc` offers."""

from reconvene.recovery.data.loader import ElasticLoader as ElasticLoader
from reconvene.recovery.data.shards import Shards as Shards
from reconvene.recovery.errors import RecoveryError as RecoveryError
from reconvene.recovery.loop import elastic as elastic
from reconvene.recovery.members import Member as Member
from reconvene.recovery.process_sets import ProcessSet as ProcessSet
from reconvene.recovery.startup import generation as generation
from reconvene.recovery.startup import init as init
from reconvene.recovery.startup import slot as slot
from reconvene.recovery.state import State as State
