import json
import os
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from torch import tensor

import reconvene.horovod.torch as hvd
from reconvene.horovod.common import process_sets, util
from reconvene.horovod.common.exceptions import HorovodVersionMismatchError
from reconvene.horovod.core import collectives, engine, stall_check, timeline
from reconvene.horovod.core.negotiation import Kind
from reconvene.horovod.core.world import current_world
from reconvene.horovod.torch import handles, operations
from tests.support import until

pytestmark = [pytest.mark.distributed(3), pytest.mark.usefixtures("started")]
REDUCIBLE = [torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64]


def gradient(function, given, upstream=None):
    given = given.double().requires_grad_()
    result = function(given)
    result.backward(torch.full_like(result, hvd.rank() + 1.0) if upstream is None else upstream)
    return given.grad.tolist()


def test_reductions_of_every_type_and_kind(rank):
    assert [hvd.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product] == [*range(6)]
    for dtype in REDUCIBLE:
        ours = tensor([[1, 2, 6][rank], 3], dtype=dtype)
        for op, first, second in [
            (None, 3, 3),
            (hvd.Sum, 9, 9),
            (3, 1, 3),
            (hvd.Max, 6, 3),
            (hvd.Product, 12, 27),
        ]:
            result = hvd.allreduce(ours, op=op)
            assert (result.tolist(), result.dtype) == ([first, second], dtype)
    assert hvd.allreduce(tensor([rank * rank, -rank * rank])).tolist() == [1, -1]
    assert hvd.allreduce(tensor([2.0]), op=hvd.Sum, prescale_factor=0.25, postscale_factor=10) == 15
    assert hvd.allreduce(torch.empty(0, 2)).shape == (0, 2)
    with pytest.warns(DeprecationWarning, match="^Parameter `average` has been replaced with `op`"):
        assert hvd.allreduce(tensor(1), average=False) == 3


@pytest.mark.releases
def test_every_form_of_allreduce(rank):
    for name, in_place in [("allreduce_", True), ("allreduce_async", False), ("allreduce_async_", True)]:
        for grouped in (False, True):
            given = [tensor([float(rank)]), tensor([2 * rank])]
            result = getattr(hvd, "grouped_" * grouped + name)(given if grouped else given[0], name="x")
            if "async" in name:
                assert isinstance(result, int)
                until(lambda handle=result: hvd.poll(handle), "the operation")
                assert given[0] == (1 if in_place else rank)
                handle, result = result, hvd.synchronize(result)
                assert hvd.synchronize(handle) is None
            results = result if grouped else [result]
            assert [each.item() for each in results] == [1, 2][: len(results)]
            assert (results[0] is given[0]) == in_place
    halved = hvd.grouped_allreduce([tensor([1 + 2.0**-20]), tensor([7])], compression=hvd.Compression.fp16)
    assert [(each.item(), each.dtype) for each in halved] == [(1, torch.float32), (7, torch.int64)]


def test_operations_match_by_name_in_any_order(rank):
    names = [*"abcde"[rank:], *"abcde"[:rank]]
    handles = {name: hvd.allreduce_async(tensor([ord(name)] * ord(name)), name=name) for name in names}
    assert {name: hvd.synchronize(handles[name])[0] for name in names[::-1]} == {n: ord(n) for n in names}
    first, second = ("x", "y") if rank else ("y", "x")
    early = hvd.allreduce_async(tensor(1), name=first) if rank else None
    if rank:
        hvd.allreduce(tensor(1), name=second), hvd.synchronize(early)
    else:
        hvd.allreduce(tensor(1), name=first), hvd.allreduce(tensor(1), name=second)


def test_threads_may_ask_at_once(rank):
    results = {}

    def work(name):
        results[name] = [hvd.allreduce(tensor(name + step), name=str(name)).item() for step in range(20)]

    threads = [threading.Thread(target=work, args=[name]) for name in (0, 100, 200)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert results == {name: [*range(name, name + 20)] for name in (0, 100, 200)}


def test_allgather_with_any_number_of_rows(rank):
    for dtype in [*REDUCIBLE, torch.uint8, torch.int8, torch.int16]:
        assert hvd.allgather(torch.full([rank, 2], rank, dtype=dtype)).tolist() == [[1, 1], [2, 2], [2, 2]]
    assert hvd.synchronize(hvd.allgather_async(tensor(rank))).tolist() == [0, 1, 2]
    given = [tensor([rank]), torch.empty(0, 4)]
    for first, second in (hvd.grouped_allgather(given), hvd.synchronize(hvd.grouped_allgather_async(given))):
        assert (first.tolist(), second.shape) == ([0, 1, 2], (0, 4))


def test_every_form_of_broadcast(rank):
    for form in (hvd.broadcast, hvd.broadcast_, hvd.broadcast_async, hvd.broadcast_async_):
        result = form(given := tensor(rank, dtype=torch.int16), 2)
        assert (hvd.synchronize(result) if "async" in form.__name__ else result) == 2
        assert given == (2 if form.__name__.endswith("_") else rank)


def test_alltoall(rank):
    assert hvd.alltoall(torch.arange(3) + 10 * rank).tolist() == [rank, 10 + rank, 20 + rank]
    rows = torch.full([7, 2], rank, dtype=torch.int16)
    for splits in ([0, 1, 2], tensor([0, 1, 2], dtype=torch.int32)):
        result, received = hvd.alltoall(rows, splits)
        assert result[:, 0].tolist() == sorted([0, 1, 2] * rank)
        assert (received.tolist(), received.dtype) == ([rank] * 3, torch.int32)
    assert [each.tolist() for each in hvd.synchronize(hvd.alltoall_async(torch.ones(3)))] == [[1] * 3] * 2


def test_reducescatter_gives_low_ranks_the_remainder(rank):
    given, ours = torch.arange(5.0) * rank, [[0, 1], [2, 3], [4]][rank]
    assert hvd.reducescatter(given).tolist() == ours
    assert hvd.synchronize(hvd.reducescatter_async(given, op=hvd.Sum, prescale_factor=2)).tolist() == [
        6 * n for n in ours
    ]
    for results in (
        hvd.grouped_reducescatter([given] * 2),
        hvd.synchronize(hvd.grouped_reducescatter_async([given] * 2)),
    ):
        assert [each.tolist() for each in results] == [ours] * 2


def test_sparse_allreduce(rank):
    given = torch.eye(3)[rank].mul(3).to_sparse()
    assert hvd.sparse_allreduce_async(given, "s", hvd.Average)().to_dense().tolist() == [1, 1, 1]
    assert hvd.sparse_allreduce_async(given, "s", hvd.Sum)().is_sparse


def test_gradients(rank):
    ones = torch.ones(2)
    assert gradient(hvd.allreduce, ones) == [2, 2]
    assert gradient(lambda x: hvd.allreduce(x).div_(2), ones) == [1, 1]
    assert gradient(lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=0.5), ones) == [3, 3]
    assert gradient(lambda x: sum(hvd.grouped_allreduce([x, 2 * x])), ones) == [6, 6]
    assert (
        gradient(hvd.allgather, torch.ones(rank + 1), torch.arange(6.0) * rank)
        == [[0], [1, 2], [3, 4, 5]][rank]
    )
    assert gradient(lambda x: hvd.broadcast(x, 1), ones) == [2 * (rank == 1)] * 2
    assert gradient(lambda x: hvd.alltoall(x, [0, 1, 2])[0], torch.ones(4)) == [2, 3, 3, 0]
    assert gradient(hvd.reducescatter, torch.ones(4)) == [1, 1, 2, 3]
    assert gradient(lambda x: hvd.reducescatter(x, op=hvd.Sum, postscale_factor=2), torch.ones(3)) == [
        6,
        12,
        18,
    ]


@pytest.mark.distributed(4)
def test_adasum_adds_orthogonal_vectors_and_averages_parallel_ones(rank):
    orthogonal, parallel, zeros = hvd.grouped_allreduce(
        [torch.eye(4)[rank], torch.ones(2), torch.zeros(1)], op=hvd.Adasum
    )
    assert (orthogonal.tolist(), parallel.tolist(), zeros.tolist()) == ([1] * 4, [1, 1], [0])
    mixed = hvd.allreduce(tensor([[1.0, 0], [1.0, 1]][rank % 2]), op=hvd.Adasum)
    assert mixed.tolist() == [1.25, 0.75]


def test_a_rank_that_has_joined_adds_zeros_and_the_last_is_named(rank):
    if rank:
        assert hvd.grouped_allreduce([tensor(3.0)], name="loss")[0] == 2
        hvd.barrier()
        for refused in (hvd.allgather, hvd.alltoall, hvd.reducescatter, lambda x: hvd.broadcast(x, 1)):
            with pytest.raises(hvd.HorovodInternalError, match="while a rank has joined"):
                refused(torch.ones(3))
    if rank == 1:
        assert hvd.allreduce(tensor(3.0), op=hvd.Sum) == 3
    assert hvd.join() == 1
    assert hvd.allreduce(tensor(1), op=hvd.Sum) == 3


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (
            lambda rank: hvd.allreduce(torch.ones(1 + rank), name="w"),
            r"shapes in allreduce 'w': rank 0 has \[1\]",
        ),
        (lambda rank: hvd.allreduce(torch.ones(1, dtype=REDUCIBLE[rank])), "data types"),
        (lambda rank: hvd.allreduce(torch.ones(1), op=hvd.Sum if rank else hvd.Max), "reductions"),
        (lambda rank: hvd.grouped_allreduce([torch.ones(1)] * (1 + rank)), "numbers of tensors"),
        (lambda rank: hvd.allgather(torch.ones(1, 1 + rank)), "shapes"),
        (lambda rank: hvd.broadcast(torch.ones(1), rank), "root ranks"),
    ],
)
def test_a_mismatch_raises_on_every_rank_and_leaves_the_group_usable(rank, call, words):
    with pytest.raises(hvd.HorovodInternalError, match=f"^Mismatched {words}"):
        call(rank)
    assert hvd.allreduce(tensor(rank), name="w") == 1


def test_mistakes_of_one_rank_raise_what_horovod_raises(rank):
    pair = hvd.add_process_set([1, 2])
    handle = hvd.allreduce_async(tensor(1), name="busy") if rank == 0 else None
    for mistake, words in [
        (lambda: hvd.allreduce(tensor(1), name="busy"), "still in flight"),
        (lambda: hvd.allreduce(tensor(1), process_set=pair), "not in the process set"),
        (lambda: hvd.allreduce(tensor(1), process_set=hvd.ProcessSet([0])), "not registered"),
        (lambda: hvd.allreduce(tensor(True)), "^Tensor type torch.BoolTensor is not supported.*torch.bool"),
        (lambda: hvd.allreduce(tensor(1, dtype=torch.uint8)), "torch.uint8"),
        (lambda: hvd.allgather(tensor([True])), "torch.bool"),
        (lambda: hvd.allreduce(torch.ones(2, 2).t()), "^Tensor is required to be contiguous"),
        (lambda: hvd.allreduce(tensor(1), average=True, op=hvd.Sum), "supersedes"),
        (lambda: hvd.broadcast(tensor(1), 3), "root rank 3"),
        (lambda: hvd.alltoall(torch.ones(4)), "multiple of the size"),
        (lambda: hvd.alltoall(torch.ones(2), [1, 1, 1]), "at most 2"),
        (lambda: hvd.alltoall(torch.ones(3), tensor([1, 1, 1])), "int32"),
        (lambda: hvd.poll(12345), "unknown"),
    ] * (rank == 0):
        with pytest.raises(ValueError, match=words):
            mistake()
    for mistake, kind, words in [
        (lambda: hvd.allreduce(tensor(1.0), op=hvd.Adasum), NotImplementedError, "non-power of 2"),
        (
            lambda: hvd.allreduce(tensor(1.0), op=hvd.Adasum, process_set=pair),
            NotImplementedError,
            "non-global",
        ),
        (lambda: hvd.reducescatter(tensor(1.0)), hvd.HorovodInternalError, "at least one dimension"),
        (lambda: hvd.reducescatter(torch.ones(3), op=hvd.Adasum), hvd.HorovodInternalError, "Adasum"),
    ] * (rank == 1):
        with pytest.raises(kind, match=words):
            mistake()
    hvd.barrier()
    assert (hvd.synchronize(handle) if handle else hvd.allreduce(tensor(1), name="busy")) == 1


@pytest.mark.distributed(3, env={"HOROVOD_STALL_CHECK_TIME_SECONDS": "1"})
def test_a_long_wait_says_what_it_is_for(rank, monkeypatch, tmp_path):
    said = []
    monkeypatch.setattr(engine, "say", said.append)
    first = hvd.allreduce_async(tensor(1), name="a" if rank else "b")
    waiter = threading.Thread(target=hvd.synchronize, args=[first])
    waiter.start()
    wanted = "for rank 0 to ask for allreduce 'a'" if rank else "for rank 1, 2 to ask for allreduce 'b'"
    until(lambda: any(line.endswith(wanted) for line in said), lambda: said)
    (tmp_path / str(rank)).touch()
    until(lambda: len(os.listdir(tmp_path)) == 3, "all to have said so")
    hvd.allreduce(tensor(1), name="b" if rank else "a")
    waiter.join()


def shorten_the_stall_check(monkeypatch):
    """Only after the start, so that a slow machine cannot trip it."""
    monkeypatch.setattr(current_world().engine(None, ""), "_stall_check", stall_check.StallCheck(0.2, 0.2))


@pytest.mark.slow
@pytest.mark.parametrize("polls", [False, True])
def test_the_stall_check_fails_the_operation_on_all_ranks(rank, monkeypatch, tmp_path, polls):
    if rank == 0:
        shorten_the_stall_check(monkeypatch)
    else:
        until((tmp_path / "0").exists, "rank 0 to give up")
    cause = None if rank else "stall check: rank 0 has waited .* s for .* to ask for allreduce 'late'"
    handle = hvd.allreduce_async_(value := tensor(1), name="late")
    until(lambda: not polls or hvd.poll(handle), "the operation to fail")
    with pytest.raises(hvd.HorovodInternalError, match=cause):
        hvd.synchronize(handle)
    (tmp_path / str(rank)).touch()
    until(lambda: len(os.listdir(tmp_path)) == 3, "all to have raised")
    assert value == 1


def test_the_stall_check_lets_a_joined_rank_wait(rank, monkeypatch, tmp_path):
    if rank == 0:
        shorten_the_stall_check(monkeypatch)
        monkeypatch.setattr(engine, "say", lambda _: (tmp_path / "warned").touch())
    else:
        until((tmp_path / "warned").exists, "rank 0 to have waited for longer than its limit")
    assert handles.start(Kind.JOIN, [], None, hvd.global_process_set).wait() == []


def test_the_stall_check_lets_an_operation_that_all_have_asked_for_take_its_time(monkeypatch):
    said, real = [], collectives.allreduce

    def slowly(*arguments):
        shorten_the_stall_check(monkeypatch)
        until(lambda: said, "a warning")
        return real(*arguments)

    monkeypatch.setattr(engine, "say", said.append)
    monkeypatch.setattr(collectives, "allreduce", slowly)
    assert hvd.allreduce(tensor(1), name="large", op=hvd.Sum) == 3
    assert said[0].endswith("to finish allreduce 'large'")


@pytest.mark.distributed(2)
def test_an_operation_that_a_rank_has_asked_for_but_does_not_carry_out_times_out(rank, monkeypatch, tmp_path):
    real = collectives.allreduce

    def never(*_):
        (tmp_path / "matched").touch()
        until((tmp_path / "over").exists, "rank 0 to give up")
        return 1 / 0

    def once_matched(*arguments):
        until((tmp_path / "matched").exists, "rank 1 to see the match")
        return real(*arguments)

    monkeypatch.setenv("HOROVOD_GLOO_TIMEOUT_SECONDS", "0.2")
    monkeypatch.setattr(collectives, "allreduce", never if rank else once_matched)
    with pytest.raises(hvd.HorovodInternalError, match="division" if rank else "(?i)timed? ?out"):
        hvd.allreduce(tensor(1))
    (tmp_path / "over").touch()


def test_the_last_to_join_is_named_with_no_operation_in_between(rank, tmp_path, monkeypatch):
    def gather(items, group, real=engine.exchange.gather):
        if items and rank:
            clock.monotonic = lambda: time.monotonic() + 1000  # The wait for rank 0 has been long.
            (tmp_path / str(rank)).touch()
        return real(items, group)

    monkeypatch.setattr(operations, "time", clock := SimpleNamespace(monotonic=time.monotonic))
    monkeypatch.setattr(engine.exchange, "gather", gather)
    if rank == 0:
        until(lambda: len(os.listdir(tmp_path)) == 2, "the others to have sent their requests to join")
    assert hvd.join() == 0


def test_a_peer_that_shuts_down_fails_what_waits_for_it_and_all_can_start_again(rank):
    pair = hvd.add_process_set([0, 2])
    if rank:
        with pytest.raises(hvd.HorovodInternalError):
            hvd.allreduce(tensor(1), process_set=pair if rank == 2 else hvd.global_process_set)
    hvd.shutdown()
    hvd.shutdown()
    assert not hvd.is_initialized()
    with pytest.raises(ValueError, match=r"^Horovod has not been initialized; use hvd.init\(\)"):
        hvd.rank()
    hvd.init()
    assert hvd.allreduce(tensor(1), op=hvd.Sum) == 3
    assert process_sets.remove_process_set(process_sets.add_process_set([0]))  # The sets are still dynamic.


def test_places_and_the_build(rank):
    places = [hvd.rank, hvd.size, hvd.local_rank, hvd.local_size, hvd.cross_rank, hvd.cross_size]
    assert [place() for place in places] == [rank, 3, rank, 3, 0, 1]
    assert hvd.gloo_built() and hvd.gloo_enabled() and hvd.is_homogeneous()
    assert not any(each() for each in (hvd.mpi_built, hvd.mpi_enabled, hvd.ddl_built, hvd.ccl_built))
    assert (hvd.cuda_built(), hvd.rocm_built()) == (bool(torch.version.cuda), bool(torch.version.hip))
    assert hvd.nccl_built() == torch.distributed.is_nccl_available()
    with pytest.raises(ValueError, match="no MPI"):
        hvd.mpi_threads_supported()
    hvd.check_extension("horovod.torch", "HOROVOD_WITH_PYTORCH", hvd.__file__, "mpi_lib_v2")
    with pytest.raises(ImportError, match=r"^Extension horovod.mxnet has not been built"):
        util.check_extension("horovod.mxnet", "HOROVOD_WITH_MXNET", hvd.__file__, "mpi_lib")
    assert list(filter(util.extension_available, util.EXTENSIONS)) == ["torch"]
    assert isinstance(error := HorovodVersionMismatchError("pytorch", "2", "1"), ImportError)
    assert (error.name, error.version, error.installed_version) == ("pytorch", "2", "1")
    assert list(filter(util.num_rank_is_power_2, range(9))) == [1, 2, 4, 8]
    assert util.split_list([1, 2, 3, 4, 5], 3) == [[1, 2], [3, 4], [5]]
    with util.env(RANK="x", UNSET="y", WORLD_SIZE=None):
        assert [os.environ[name] for name in ("RANK", "UNSET", "WORLD_SIZE")] == ["x", "y", "3"]
    assert os.environ["RANK"] == str(rank) and "UNSET" not in os.environ
    assert hvd.mpi_ops.Compression is hvd.Compression
    assert hvd.elastic.ElasticSampler(range(3)).processed_indices == set()


def test_a_world_of_some_ranks(rank):
    hvd.shutdown()
    if rank == 0:
        with pytest.raises(ValueError, match="not among the ranks"):
            hvd.init(comm=[1, 2])
        return
    hvd.init(comm=tensor([1, 2]).numpy())
    assert (hvd.rank(), hvd.size(), hvd.local_rank()) == (rank - 1, 2, rank - 1)
    assert hvd.broadcast(tensor(rank), 0) == 1


def test_objects_and_parameters(rank):
    assert hvd.broadcast_object((lambda: rank) if rank == 1 else None, root_rank=1)() == 1
    assert hvd.allgather_object("x" * rank) == ["", "x", "xx"]
    for shape in (dict, lambda pairs: [*pairs], lambda pairs: [value for _, value in pairs]):
        named = [("a", torch.nn.Parameter(torch.full([2, 3], float(rank)).t())), ("b", tensor(rank == 2))]
        hvd.broadcast_parameters(shape(named), root_rank=2)
        assert (named[0][1].unique().item(), named[1][1].item()) == (2, True)
    with pytest.raises(ValueError, match=r"^invalid params of type: .*generator"):
        hvd.broadcast_parameters(torch.nn.Linear(1, 1).parameters(), 0)


def test_static_process_sets(rank, monkeypatch):
    hvd.shutdown()
    monkeypatch.delenv("HOROVOD_DYNAMIC_PROCESS_SETS")
    pair, single = hvd.ProcessSet([2, 0]), hvd.ProcessSet([1])
    assert (pair.ranks, pair.process_set_id, pair.size(), pair.rank()) == ([0, 2], None, None, None)
    for sets, words in [
        ([pair, hvd.ProcessSet([0, 2])], "duplicate.*already"),
        ([hvd.ProcessSet([rank])], "disagree"),
    ]:
        with pytest.raises(ValueError, match=words):
            hvd.init(process_sets=sets)
    hvd.init(process_sets=[pair, single])
    assert [each.process_set_id for each in (hvd.global_process_set, pair, single)] == [0, 1, 2]
    assert (hvd.global_process_set.ranks, pair.size(), pair.included()) == ([0, 1, 2], 2, rank != 1)
    if pair.included():
        assert (pair.rank(), hvd.allreduce(tensor(rank), process_set=pair)) == (rank // 2, 1)
        assert hvd.broadcast_object(rank, 2, process_set=pair) == 2
        assert hvd.alltoall(tensor([rank] * 2), process_set=pair).tolist() == [0, 2]
    else:
        hvd.barrier(single)
        with pytest.raises(ValueError, match="included"):
            pair.rank()
    with pytest.raises(ValueError, match="dynamic"):
        hvd.add_process_set([0])


@pytest.mark.releases
def test_dynamic_process_sets(rank, monkeypatch):
    hvd.shutdown()
    monkeypatch.setenv("HOROVOD_DYNAMIC_PROCESS_SETS", "1")
    hvd.init()
    other = hvd.add_process_set(hvd.ProcessSet([2]))
    for _ in range(2):
        pair = hvd.add_process_set([0, 1])
        assert pair.process_set_id == 2
        assert rank == 2 or hvd.allreduce(tensor(1), op=hvd.Sum, process_set=pair) == 2
        for ranks, words in [
            ([1, 0], "already"),
            ([0, 1, 2], "already"),
            ([3], "from 0 to 2"),
            ([], "from 0"),
        ]:
            with pytest.raises(ValueError, match=words):
                hvd.add_process_set(ranks)
        assert hvd.remove_process_set(pair) and pair.process_set_id is None
    assert not hvd.remove_process_set(pair) and not hvd.remove_process_set(hvd.global_process_set)
    assert other.process_set_id == 1 and current_world().sets == {1: (2,)}


def test_an_operation_is_in_the_timeline_before_it_counts_as_done(monkeypatch):
    """Otherwise a script could close the trace in between."""
    submitted, real, was_done = [], engine.Engine.submit, []
    monkeypatch.setattr(
        engine.Engine, "submit", lambda self, each: submitted.append(each) or real(self, each)
    )
    monkeypatch.setattr(timeline, "record", lambda *_: was_done.append(submitted[0].results is not None))
    hvd.barrier()
    assert was_done == [False]


def test_a_timeline(rank, tmp_path):
    hvd.start_timeline(str(tmp_path / "trace.json"))
    hvd.allreduce(tensor(1), name="loss")
    hvd.stop_timeline()
    hvd.barrier()
    events = json.loads((tmp_path / "trace.json").read_text())
    assert [event["name"] for event in events if event.get("tid") == "loss"] == [
        "NEGOTIATE_ALLREDUCE",
        "ALLREDUCE",
    ]
