"""Values that the pure core, the agents and the workers all go by."""

LOOPBACK = "127.0.0.1"
# The --rdzv-id of a job that was given none, as under torchrun.
DEFAULT_JOB_ID = "none"
MAX_NODES = 4096
MAX_WORKERS = 4096  # On one node.
UNLIMITED_RESTARTS = 10**9
SHARED = ""  # The name of the part of a State that every rank holds. Checkpoints have it.

# Seconds between two heartbeats of an agent.
HEARTBEAT = 0.5
DEFAULT_HEARTBEAT_TIMEOUT = 3.0
# Seconds after which a process says again what it is waiting for.
REMINDER = 30.0

# Where a worker spends its time: the percent of one window that it was at each place.
Profile = dict[str, int]
PROFILE_WINDOW = 4.0
IN_A_COLLECTIVE = "a collective"

# The two operations in a worker's log of collectives that stand for others: those to follow, and none at all.
DDP_BACKWARD = "backward"
DESTRUCTION = "destroy_process_group"
# An operation in that log which is compared with no other rank's.
RECEIVE = "recv"
