"""Why something has happened, as a code with facts, and the words for each code.

Decisions go by the codes. Only what shows a reason to the user turns it into text, so the words below can be
changed freely. In them, `{parts}` stands for further reasons joined by semicolons, and `{items}` by commas.
"""

import enum
import re

from msgspec import Struct


class Code(enum.Enum):
    """A kind of reason, with its wording. Calling one with the facts that this names makes a Reason."""

    wording: str
    fact_names: set[str]

    def __new__(cls, wording: str) -> "Code":
        """Numbers the codes, so that two with one wording stay two."""
        code = object.__new__(cls)
        code._value_, code.wording = len(cls.__members__), wording
        code.fact_names = set(re.findall(r"{(\w+)}", wording)) - {"parts", "items"}
        return code

    def __call__(self, *parts: "Reason | None", **facts: object) -> "Reason":
        """Returns a reason of this kind. Its `parts` are further reasons, of which None is left out."""
        texts = {name: f"{fact:g}" if isinstance(fact, float) else str(fact) for name, fact in facts.items()}
        return Reason(self.name, texts, tuple(filter(None, parts)))

    SEVERAL = "{parts}"
    LIST = "{items}"
    LONG_LIST = "{items} and {more} more"

    # How a job ends.
    SUCCEEDED = ""
    WORKER_FAILED = "{failure}{parts}"
    STOPPED_BY_SIGNAL = "{node} was stopped by {signal}"
    AGENT_FAILED = "{node} cannot continue: {error}"
    GAVE_UP = "gave up after {seconds} s waiting for {parts}"
    NO_RESTART_LEFT = "{parts}, and no restart is left"
    NO_WORKER_LEFT = "no worker is left"
    TOO_MANY_RECONFIGURATIONS = "{parts}, which exceeds --reset-limit={limit}"
    LOST_AFTER_TRAINING = (
        "a node was lost after training had finished, but before its workers had; the job is not run again"
    )
    IMPOSSIBLE_SIZE = "{parts}; --nnodes={nnodes} with {workers} on each node cannot make that"

    # The note that follows the headline in WORKER_FAILED.
    AFTER_RESTARTS = ", after {restarts}"
    SAME_EACH_TIME = ", after {restarts} that ended in the same error"
    RESTART_WOULD_NOT_HELP = "; a restart would not help"
    FATAL_EXIT_CODE = ", which --fatal-exit-codes lists"
    COULD_HAVE_RECOVERED = "; with --max-restarts the job would have recovered"

    # A failure's headline, and how the process failed.
    RANK_FAILED = "rank {rank} (local rank {local_rank} on {host}, pid {pid}) {parts}"
    STORE_FAILED = "the workers' store (on {host}, pid {pid}) {parts}"
    EXITED = "exited with code {code}"
    EXITED_AFTER_LOGGING = "{parts}, after it had logged {error}"
    KILLED_BY_SIGNAL = "was killed by {signal}"
    KILLED_BY_AGENT = "was killed for being {state}"
    RAISED = "raised {error}"
    OUT_OF_MEMORY = "ran out of memory, and {parts}"
    OUT_OF_MEMORY_WITH_USAGE = "ran out of memory, and {parts}; {usage}"
    CRASHED = "crashed in native code, and {parts}"
    ABORTED_AT_EXIT = "{parts} while Python exited, after its script had ended"
    LOST_PEER = "lost its connection to a peer"
    TIMED_OUT = "timed out waiting for a peer"

    # How the ranks' collectives differ.
    OTHER_OPERATION = "called a different collective than its peers ({parts})"
    OTHER_GROUP = "and its peers wait for each other in different groups ({parts})"
    OTHER_CALL = "called a collective at a different line than its peers, with another tensor ({parts})"
    OTHER_SIZE = "gave a collective a tensor of a different size than its peers ({parts})"
    OTHER_TYPE = "gave a collective a tensor of a different dtype than its peers ({parts})"
    OTHER_ROOT = "gave a collective a different root than its peers ({parts})"
    CALLED = "{ranks}: {call}"
    CALLED_BY_DDP = "{ranks}: DistributedDataParallel's all_reduce, for the forward pass at {place}"
    TOO_LARGE_MESSAGE = "was sent a larger tensor than it expected, so the ranks' tensors are unequal"

    # What the ranks' stacks and profiles show.
    HANG = "{parts}, and the job made no progress for {seconds} s"
    HANG_WITHOUT_SUSPECT = "the job made no progress for {seconds} s, and no rank stands out"
    LEFT_EARLY = "{parts}, while rank {rank} on {host} still needed it"
    MISSED_BY_PEER = "{parts}, and rank {rank} on {host} gave up waiting"
    LIKEWISE = "{parts} (likewise {ranks})"
    FROZEN = "is frozen"
    STUCK = "is stuck"
    HOLDS_GIL = "holds the GIL"
    ODD_ONE_OUT = "is the odd one out"
    DID_NOT_COME = "did not come"
    EXITED_BEFORE_COLLECTIVE = "has exited before a collective"
    IN_OTHER_COLLECTIVE = "waits in a different collective than the rest"
    MISSES_COLLECTIVE = "does not come to a collective"
    STALLED = "the job has stalled, with no progress for {seconds} s: {parts}"
    NO_SUSPECT = "no rank stands out"
    BROKEN_LINK = "{host} cannot reach {other} at {address}: {error}"
    GOES_ON = "the job makes progress again"
    LEFT_FUNCTION = "{how}, and so left the elastic function while {parts}"
    OTHERS_COMMITTED = "other ranks went on committing"
    OTHERS_WAITED = "other ranks waited for it in a collective"
    OTHERS_RETURNED = "other ranks waited for it to return too"
    WITH_STACKS = "{parts}{stacks}"
    STRAGGLER = "rank {rank} on {host} is a straggler: {parts}"
    KEEPS_OTHERS_WAITING = "the others wait for it {lead}% of the time, and it spends {share}% at {place}"
    MORE_STRAGGLERS = "likewise {ranks}"

    # Why a generation ends, and what follows.
    RESTART = "restart {number}"
    RECOVERY = "recovery {number}"
    OF_LIMIT = "{parts} of {limit}"
    BACKOFF = "{parts} in {seconds} s, as {starts} starts in a row failed within {within} s"
    REPLACED = "{parts}, and is replaced"
    SAME_INCIDENT = "{parts}, in the same incident"
    AFTER_OUTAGE = "{parts}, after an outage"
    NODES_JOINED = "{nodes} joined"
    NODE_ENDED = "lost {node}: it has ended"
    NODE_SILENT = "lost {node}: silent for {seconds} s"
    NODE_WITHDRAWN = "the scheduler has taken a node from the job, and lets the rest run"
    STILL_LOADING = "starting without {nodes}, still loading libraries"
    HOST_BLACKLISTED = "{host} has failed {count} times and is left out for {seconds} s"
    NO_STATE_LEFT = "no worker that has the state is left, so all workers restart"
    STATE_IS_LOST = "the workers cannot continue from the state that they have, so all restart"
    NEW_RANK_0 = (
        "a new worker on {node} takes rank 0, as the one there has skipped what the script sets up for rank 0"
    )
    FIXED_SIZE = "the job needs exactly {workers}, as {why}"
    STAYS_TO_HAND_OVER = "{nodes} began to leave too late to hand the state over, so the job stops once more"
    GOING_ON = "continuing with {workers}"
    GOING_ON_NODES = "continuing with {workers} on {nodes}"
    MORE_ARE_STARTING = "the other workers join when they are ready"

    # What a node waits for.
    WAITING = "waiting for {parts}"
    COORDINATOR = "the job's coordinator"
    COORDINATOR_AT = "the coordinator at {address} port {port}: {error}"
    ENDPOINT_AT = "the endpoint {endpoint}: {error}"
    ETCD_AT = "etcd at {endpoint}: {error}"
    EVERY_MEMBER_NEEDED = "without it, every member must be here"
    FORMER_JOB = "the job that this node was cut off from, or a new node to start it again with"
    MORE_NODES = "more nodes: {here} of {needed} nodes here ({hosts})"
    MORE_SLOTS = "more hosts: {here} of {needed} slots here ({hosts})"
    MORE_WORKERS = "more nodes: {here} of {needed} workers here ({hosts}); {parts}"
    MISSING_NODE_RANKS = "{parts}, missing --node-rank {ranks}"
    OTHER_NODES = "the job's other nodes"
    SILENT_NODES = "an answer from {parts}"
    NODE = "{host} (pid {pid})"
    NO_QUORUM = "{parts}: too few nodes are here to continue safely"
    SCHEDULER_TO_SHRINK = "the scheduler to let the job shrink: {parts}"
    OWN_PREPARATION = "libraries to load, or old workers to stop"
    PREPARATION = "{nodes} to load libraries or stop old workers"
    STOPPING_WORKERS = "the workers on {nodes} to stop"
    BUSY_RANKS = "rank {ranks}, busy in its own code, to reach a collective or a commit"
    LATE_RANKS = "{ranks} to come to where the others have stopped or finished"
    NEW_WORKERS = "new workers on {nodes} to reach the elastic function"
    COOL_DOWN = "a cool-down to end: {parts}"
    SPARE = "a place in the job: this node is a spare"

    # Why the nodes may not have found each other.
    OTHER_JOB_FORMING = (
        "another job is forming there too: if it should be this one, its --rdzv-id or token differs"
    )
    ENDPOINT_IS_LOOPBACK = (
        "the endpoint {endpoint} is loopback, so {host} cannot meet nodes on other machines"
    )
    DIRECTORY_FULL = "it already serves {jobs} jobs"
    DIRECTORY_STARTING = "it has only just started"
    NO_SUCH_JOB = "it knows no such job"
    LAST_RUN = "etcd has on record that the last run with this id {parts}"
    RUN_SUCCEEDED = "succeeded"
    RUN_FAILED = "ended with status {status}: {parts}"

    # Why a node cannot be part of the job.
    TURNED_NODE_AWAY = "turned a node away: {parts}"
    TURNED_CALLER_AWAY = "turned away {caller}"
    CANNOT_JOIN = "{host} cannot join {parts}"
    CANNOT_USE = "cannot use {parts}"
    BACKENDS_DIFFER = "nodes disagree on --rdzv-backend: {static} has static, {dynamic} has c10d"
    WORLD_SIZES_DIFFER = "{node} and {other} differ in --world-sizes or in --nproc-per-node"
    NNODES_DIFFER = "nodes disagree on --nnodes: {node} has {nnodes}, {other} has {other_nnodes}"
    COMMANDS_DIFFER = (
        "{node} already runs a job at this endpoint, and {other} came with another command; "
        "give each job its own --rdzv-id"
    )
    NODE_RANK_TAKEN = (
        "{node} and {other} both claim --node-rank={rank}; "
        "give each node its own, and each job its own --rdzv-id"
    )
    JOB_ON_LOOPBACK = (
        "{host} was given a loopback endpoint, which keeps its job on that machine, and {other} came from "
        "another; give every node an address of {host} that all can reach"
    )
    ETCD_ON_LOOPBACK = (
        "{host} reaches etcd by loopback, so {other} cannot learn its address; give {host} an address of "
        "etcd that is on the nodes' network, or --local-addr"
    )
    NODE_REPLACED = "{other} has replaced {node} as --node-rank={rank}"
    JOB_REPLACED = "{node} was cut off from its job, and {other} has come with another"
    ENDED_WITHOUT_NODE = "the job went on without this node, and {parts}"
    ALREADY_SUCCEEDED = "the job had succeeded before this node came; to run it again, give another --rdzv-id"

    # Why a node gives up its run, and looks for the job anew.
    OTHER_NODES_ENDED = "the job's other nodes have ended, and may have gone on without this one first"
    OTHER_RUN = "another run of this job goes on at {address}; this one stops and joins it"
    OTHER_RUN_IN_ETCD = "etcd has another run of this job on record; this one stops and joins it"
    TOO_FEW_MEMBERS = "too few of the job's members are left, so this node looks for others"

    # What only concerns the node that says it.
    THIS_IS_NODE = "this is node {node_rank}"
    COORDINATES_NOW = "this node coordinates the job now"
    LEFT_OUT = "the job has gone on without this node"
    LEFT_EXIT_BARRIER = "{node} is done, and leaves after waiting {seconds} s for the other nodes"
    OUTCOME_NOT_RECORDED = "etcd has no record of this job's end ({error}), so a latecomer may run it again"
    FIREWALL = (
        "port {port} of {node} refuses calls although that node is alive; open the firewall between the "
        "nodes, or the job may not survive the loss of its coordinator"
    )
    STORE_PORT_SHARED = (
        "a worker on {address} takes {endpoint} for torch's store, but several jobs share that port; use "
        'init_method="env://", or give each job its own --master-port'
    )


class Reason(Struct, frozen=True):
    """A code with its facts. `str` gives the words."""

    code_name: str
    """Agents send this, so that adding or rewording a code changes no other."""
    facts: dict[str, str] = {}
    parts: tuple["Reason", ...] = ()

    def __post_init__(self) -> None:
        # Decoding runs this too, so a damaged message is refused and does not fail when it is shown.
        if self.code_name not in Code.__members__:
            raise TypeError("there is no such reason code")
        if self.facts.keys() != self.code.fact_names:
            raise TypeError(f"{self.code.name} takes the facts {sorted(self.code.fact_names)}")

    @property
    def code(self) -> Code:
        """Returns the kind of this reason."""
        return Code[self.code_name]

    def __str__(self) -> str:
        parts = list(map(str, self.parts))
        return self.code.wording.format(parts="; ".join(parts), items=", ".join(parts), **self.facts)

    def has(self, *codes: Code) -> bool:
        """Tells whether this reason, or any part of it, has one of the codes."""
        return self.find(*codes) is not None

    def find(self, *codes: Code) -> "Reason | None":
        """Returns this reason if it has one of the codes, or else the first part of it that has."""
        found = (part.find(*codes) for part in self.parts)
        return self if self.code in codes else next(filter(None, found), None)

    def without(self, code: Code) -> "Reason":
        """Returns this reason without its parts of that code."""
        return Reason(self.code_name, self.facts, tuple(part for part in self.parts if part.code is not code))


def joined(*reasons: Reason | None) -> Reason | None:
    """Returns one reason for all that are given, or None if none is."""
    given = list(filter(None, reasons))
    return Code.SEVERAL(*given) if len(given) > 1 else next(iter(given), None)
