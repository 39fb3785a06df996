"""The table of error texts, on what torch, Gloo, NCCL and Python really print."""

import errno
import importlib
import os

import pytest
import torch

from reconvene.diagnosis import classify
from reconvene.diagnosis.classify import ErrorKind as Kind

GLOO = "RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/"

TEXTS = [
    (f"{GLOO}pair.cc:547] Connection closed by peer [127.0.0.1]:40211", {Kind.LOST_PEER}),
    (
        f"{GLOO}pair.cc:538] Read error [10.0.0.2]:5113: Connection reset by peer",
        {Kind.LOST_PEER, Kind.BROKEN_CONNECTION},
    ),
    (
        f"{GLOO}unbound_buffer.cc:78] Timed out waiting 2000ms for recv operation to complete",
        {Kind.LOST_PEER, Kind.PEER_TIMEOUT},
    ),
    ("RuntimeError: [Rank 0]: Ranks 1 failed to pass monitoredBarrier in 2000 ms", {Kind.PEER_TIMEOUT}),
    (
        "torch.distributed.DistNetworkError: Failed to recv, got 0 bytes. Connection was likely closed. "
        "Did the remote server shutdown or crash?",
        {Kind.LOST_PEER},
    ),
    (
        "torch.distributed.DistStoreError: wait timeout after 2000ms, keys: /default_pg/0//cpu//0/1",
        {Kind.PEER_TIMEOUT},
    ),
    ("torch.distributed.DistBackendError: NCCL communicator was aborted on rank 1. ", {Kind.LOST_PEER}),
    (
        "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting "
        "prematurely.",
        {Kind.LOST_PEER},
    ),
    (
        "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=3, OpType=ALLREDUCE, "
        "NumelIn=1, NumelOut=1, Timeout(ms)=600000) ran for 600012 milliseconds before timing out.",
        {Kind.PEER_TIMEOUT},
    ),
    ("socketProgress: Connection closed by remote peer node1<51234>", {Kind.LOST_PEER}),
    (
        "[enforce fail at /pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:456] "
        "op.preamble.length <= op.nbytes. 8 vs 4",
        {Kind.LOST_PEER, Kind.UNEQUAL_SIZES},
    ),
    (
        "RuntimeError: Expected to have finished reduction in the prior iteration before starting a new one.",
        {Kind.UNUSED_PARAMETERS},
    ),
    (classify.ABORTED, {Kind.LOST_PEER}),
    (f"{classify.HOROVOD_STALLED}: rank 1 is missing", {Kind.LOST_PEER, Kind.PEER_TIMEOUT}),
    ("RuntimeError: DataLoader worker (pid 4242) is killed by signal: Killed. ", {Kind.CHILD_KILLED}),
    ("RuntimeError: DataLoader worker (pid(s) 4242) exited unexpectedly", {Kind.CHILD_KILLED}),
    ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.", {Kind.OUT_OF_GPU_MEMORY}),
    (
        "RuntimeError: DataLoader worker (pid 77) is killed by signal: Bus error. It is possible that "
        "dataloader's workers are out of shared memory. Please try to raise your shared memory limit.",
        {Kind.OUT_OF_SHARED_MEMORY},
    ),
    (
        "RuntimeError: unable to write to file </torch_77_1_0>: No space left on device (28)",
        {Kind.OUT_OF_SHARED_MEMORY, Kind.DISK_FULL},
    ),
    ("RuntimeError: CUDA error: invalid device ordinal", {Kind.MISSING_GPU}),
    ("RuntimeError: CUDA error: uncorrectable ECC error encountered", {Kind.FAULTY_GPU}),
    # A user's own errors that look a little like those.
    ("ncclInvalidUsage: This usually reflects invalid usage of NCCL library.", set()),
    ("RuntimeError: the database: Connection closed by peer", set()),
    ("TimeoutError: The read operation timed out", set()),
    ("ValueError: the peer review column is missing", set()),
    ("RuntimeError: mat1 and mat2 shapes cannot be multiplied (4x3 and 5x2)", set()),
]


def kinds_of(text):
    return {kind for kind in Kind if classify.matches(text, kind)}


def fail_with(code):
    raise OSError(code, os.strerror(code))


@pytest.mark.parametrize(("text", "kinds"), TEXTS)
def test_a_text_is_of_just_its_kinds(text, kinds):
    assert kinds_of(text) == kinds
    assert classify.is_symptom(text) == bool(kinds & {Kind.LOST_PEER, Kind.PEER_TIMEOUT})


@pytest.mark.parametrize(
    ("cause", "kind"),
    [
        (lambda: torch.empty(2**50), Kind.OUT_OF_MEMORY),
        (lambda: bytearray(2**60), Kind.OUT_OF_MEMORY),
        (lambda: importlib.import_module("no_such_module"), Kind.MISSING_MODULE),
        (lambda: os.stat("/no/such/file"), Kind.MISSING_FILE),
        (lambda: fail_with(errno.EMFILE), Kind.OUT_OF_DESCRIPTORS),
        (lambda: fail_with(errno.EDQUOT), Kind.DISK_FULL),
        (lambda: fail_with(errno.EPIPE), Kind.BROKEN_CONNECTION),
    ],
)
def test_an_error_of_the_installed_releases_is_recognised(cause, kind):
    with pytest.raises(Exception) as caught:
        cause()
    assert kinds_of(caught.exconly()) == {kind}
