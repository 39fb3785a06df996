import concurrent.futures
import threading
import types

import pytest
import torch
import torch.distributed as dist

from reconvene.agent import failures
from reconvene.diagnosis import classify
from reconvene.recovery import backends, gpus
from reconvene.recovery.errors import is_lost_connection
from reconvene.recovery.partitions import Partition


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        pytest.param([("a", "", 2)] * 2 + [("b", "", 2)] * 2, backends.GLOO_AND_NCCL, id="a GPU each"),
        pytest.param([("a", "", 1)] * 4, backends.GLOO, id="a workstation"),
        pytest.param([("a", str(n), 1) for n in range(4)], backends.GLOO_AND_NCCL, id="bound by a scheduler"),
        pytest.param([("a", "0", 1, f"GPU-{n}") for n in range(4)], backends.GLOO_AND_NCCL, id="cgroups"),
        pytest.param([("a", "0", 1)] * 2 + [("a", "1", 1)], backends.GLOO, id="two bound to one"),
        pytest.param([("a", "", 8), ("b", "", 0)], backends.GLOO, id="a node without"),
    ],
)
def test_all_ranks_choose_nccl_only_if_each_has_a_gpu(monkeypatch, ranks, expected):
    store, mine = dist.HashStore(), threading.local()

    class Environment:
        def get(self, name, default):
            return mine.visible if name == "CUDA_VISIBLE_DEVICES" else default

    monkeypatch.setattr(backends, "os", types.SimpleNamespace(environ=Environment()))
    monkeypatch.setattr(gpus, "host_id", lambda: mine.host)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: mine.count)
    monkeypatch.setattr(torch.cuda, "_raw_device_uuid_nvml", lambda: mine.uuids)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)

    def choose(rank):
        mine.host, mine.visible, mine.count, *mine.uuids = rank
        return backends.choose(store, len(ranks))

    with concurrent.futures.ThreadPoolExecutor(len(ranks)) as pool:
        assert list(pool.map(choose, ranks)) == [expected] * len(ranks)


@pytest.mark.parametrize(
    ("local_rank", "used", "expected"), [(3, [], 3), (3, [0, 3], 3), (1, [0, 5], 5), (9, [], 1), (2, [0], 0)]
)
def test_a_tensor_with_no_counterpart_goes_to_the_gpu_that_the_rank_uses(
    monkeypatch, local_rank, used, expected
):
    monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(gpus, "in_use", lambda: [torch.device("cuda", index) for index in used])
    assert gpus.own_device("cuda") == torch.device("cuda", expected)


def test_received_tensors_go_to_the_devices_of_their_counterparts(monkeypatch):
    live = [types.SimpleNamespace(device=torch.device(name)) for name in ("cuda:5", "cpu", "cuda:6")]
    monkeypatch.setattr(Partition, "_flatten", lambda *_: types.SimpleNamespace(tensors=live))
    part = Partition()
    part.put("value", None)
    assert [*map(str, part._own_devices("value", ["cuda", "cpu", "cuda"]))] == ["cuda:5", "cpu", "cuda:6"]
    assert [*map(str, part._own_devices("value", ["cpu", "cuda", "cuda"]))] == ["cpu", "cuda:5", "cuda:5"]


@pytest.mark.parametrize(
    "text",
    [
        "[../third_party/gloo/gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:4711",
        "NCCL communicator was aborted on rank 2. ",
        "NCCL communicator was aborted after a previous error",
        "ncclRemoteError: A call failed possibly due to a network error or a remote "
        "process exiting prematurely.",
        "ncclSystemError: System call (e.g. socket, malloc) or external library call failed or "
        "device error. ",
        "ncclInternalError: Internal check failed.",
        "[1] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d key-value "
        "store by key '0', but store->get('0') got error: Broken pipe",
        classify.ABORTED,
        classify.NCCL_FAILED,
    ],
)
def test_a_worker_and_its_agent_agree_on_what_is_a_lost_peer(text):
    assert is_lost_connection(RuntimeError(text)) and failures.is_symptom(text)


@pytest.mark.parametrize(
    "text",
    [
        "CUDA out of memory. Tried to allocate 2.00 GiB",
        "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.\nDuplicate GPU detected",
        "ncclUnhandledCudaError: Call to CUDA function failed.",
    ],
)
def test_a_ranks_own_error_is_no_lost_peer(text):
    assert not is_lost_connection(RuntimeError(text)) and not failures.is_symptom(text)


@pytest.mark.slow
def test_the_scripts_own_interfaces_stay_through_a_recovery(run):
    job = run(2, "--max-restarts=1", text="""
        os.environ.update(NCCL_SOCKET_IFNAME="ib0", GLOO_SOCKET_IFNAME="lo,lo")
        rc.init()

        @rc.elastic
        def train(state):
            total(1)
            kit.record(names=[os.environ[f"{each}_SOCKET_IFNAME"] for each in ("NCCL", "GLOO", "TP")])
            total(1)
            if kit.rank() == 1 and once("died"):
                die()

        train(rc.State())
        """).ends_with(0)  # fmt: skip
    assert [each["names"] for each in job.records()] == [["ib0", "lo,lo", "lo"]] * 4
