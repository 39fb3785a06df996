"""What to try after a failure."""

import signal

from reconvene.diagnosis.classify import ErrorKind, matches
from reconvene.errors import NEVER_FORMED, NODE_LOST
from reconvene.membership.model import NO_RANK, STORE_RANK, Failure, FailureKind, Outcome
from reconvene.reasons import Code, Reason

FOR_LOST_NODE = "the scheduler's log, or `dmesg` on {host}, may say what has ended it or cut it off"
_SAME_ORDER = "every rank must make the same collectives in the same order"
_BY_KIND = {
    FailureKind.OUT_OF_MEMORY: "give the job more memory, or use fewer DataLoader workers or a smaller batch",
    FailureKind.CRASH: "suspect the compiled library that it was in, or one that was built for another torch",
    FailureKind.ABORT_AT_EXIT: "call destroy_process_group() and join all threads before the script ends",
    FailureKind.PEER_LOSS: (
        "no worker is known to have failed first, so check the links with `reconvene doctor`"
    ),
    FailureKind.TIMEOUT: f"{_SAME_ORDER}; if they do, `reconvene doctor` with these flags checks the links",
    FailureKind.LEFT_EARLY: f"{_SAME_ORDER}; look for uneven data, or a `break` or `return` on one rank",
    FailureKind.ABSENT: f"{_SAME_ORDER}; if this one is only slow, raise init_process_group's timeout",
    FailureKind.MISMATCH: f"{_SAME_ORDER}; look for a branch, a `continue` or a loop that differs by rank",
    FailureKind.HANG: "if it is only slow there, raise --hang-timeout or call rc.heartbeat() in it",
    FailureKind.NODE_LOST: FOR_LOST_NODE,
}
_SAME_SIZE = "give that tensor the same size on every rank; pad uneven ones, or use all_gather_object"
_UNUSED_PARAMETERS = (
    "if a branch leaves parameters out, give DistributedDataParallel find_unused_parameters=True"
)
_BY_MISMATCH = {
    Code.OTHER_SIZE: _SAME_SIZE,
    Code.OTHER_TYPE: "give that tensor the same dtype on every rank",
    Code.OTHER_GROUP: "ranks that share two groups must use them in the same order",
    Code.OTHER_ROOT: "give every rank the same `src` or `dst`",
    Code.TOO_LARGE_MESSAGE: f"{_SAME_ORDER}, with tensors of the same size and dtype",
}
# The first that fits is given.
_BY_ERROR = {
    ErrorKind.UNUSED_PARAMETERS: _UNUSED_PARAMETERS,
    ErrorKind.OUT_OF_GPU_MEMORY: "use a smaller batch, or activation checkpointing",
    ErrorKind.OUT_OF_MEMORY: _BY_KIND[FailureKind.OUT_OF_MEMORY],
    ErrorKind.OUT_OF_DESCRIPTORS: "raise `ulimit -n`",
    ErrorKind.OUT_OF_SHARED_MEMORY: "give /dev/shm more room, or use fewer DataLoader workers",
    ErrorKind.DISK_FULL: "free some disk space on {host}",
    ErrorKind.MISSING_MODULE: "check that {host} has the same packages as the other nodes",
    ErrorKind.MISSING_FILE: "check that the path exists on {host}",
    ErrorKind.MISSING_GPU: "start no more workers than {host} has GPUs",
    ErrorKind.FAULTY_GPU: "take {host} out of the job, as its GPU is faulty",
}
_BY_SIGNAL = {
    signal.SIGKILL: "`dmesg` on {host}, or the scheduler's log, may say who killed it",
    signal.SIGTERM: "something on {host} stopped this one process; look in the scheduler's log",
    signal.SIGBUS: "check that /dev/shm has room, and that no mapped file has changed",
    signal.SIGILL: "a library was built for a newer CPU than {host} has",
}


def for_outcome(outcome: Outcome) -> str:
    """Returns what to try after a job has ended in this way, or an empty string."""
    reason = outcome.reason
    if outcome.cause:
        return for_failure(outcome.cause)
    if reason.code is not Code.GAVE_UP:
        return ""
    if outcome.status == NEVER_FORMED:
        return "look at the other nodes' output, or check them all with `reconvene doctor`"
    misses_a_node = reason.has(Code.SILENT_NODES, Code.NODE_SILENT, Code.NODE_ENDED)
    # A lower minimum would bring no quorum, no consent from the scheduler, and no state that fits.
    could_shrink = not reason.has(Code.NO_QUORUM, Code.SCHEDULER_TO_SHRINK, Code.FIXED_SIZE)
    if outcome.status == NODE_LOST and misses_a_node and could_shrink:
        return "look at that node; with a lower MIN in --nnodes the rest continue"
    return ""


def for_failure(cause: Failure) -> str:
    """Returns what to try after this failure, or an empty string."""
    if cause.rank == STORE_RANK or cause.killed_for:
        return ""
    if cause.how.has(Code.OTHER_OPERATION, Code.OTHER_CALL, *_BY_MISMATCH):
        return _for_mismatch(cause.how)
    if cause.rank == NO_RANK and cause.kind is FailureKind.HANG:
        return f"{_BY_KIND[FailureKind.HANG]}; else {_BY_KIND[FailureKind.TIMEOUT]}"
    advice = _BY_KIND.get(cause.kind, "")
    if cause.kind is FailureKind.HANG and cause.how.has(Code.RAISED, Code.FROZEN):
        return ""
    if cause.how.has(Code.EXITED_BEFORE_COLLECTIVE, Code.IN_OTHER_COLLECTIVE, Code.MISSES_COLLECTIVE):
        return _BY_KIND[FailureKind.LEFT_EARLY]
    if cause.kind in (FailureKind.RAISED, FailureKind.EXIT):
        words = cause.summary or cause.detail.rpartition("\n")[2]
        advice = next((text for kind, text in _BY_ERROR.items() if matches(words, kind)), "")
    if cause.kind in (FailureKind.EXIT, FailureKind.CRASH):
        advice = next((text for signum, text in _BY_SIGNAL.items() if signum == -cause.exit_code), advice)
    return advice.format(host=cause.host)


def _for_mismatch(finding: Reason) -> str:
    if finding.has(Code.CALLED_BY_DDP):
        return f"every rank must call backward() in every step; {_UNUSED_PARAMETERS}"
    fitting = (text for code, text in _BY_MISMATCH.items() if finding.has(code))
    return next(fitting, _BY_KIND[FailureKind.MISMATCH])
