"""Unequal collectives are reported as what they are, whichever way they make Gloo fail."""

import re

import pytest

import reconvene as rc
from reconvene.constants import DDP_BACKWARD, DESTRUCTION
from reconvene.membership import collectives
from reconvene.membership.collectives import RankLog
from tests.support import SCRIPTS
from tests.support.terminal import Terminal

UNEQUAL = SCRIPTS / "unequal.py"
SIZE = "gave a collective a tensor of a different size than its peers"
OPERATION = "called a different collective than its peers"
FOUR = "all_reduce of float32[4]"
# The headline, with rank 1's call and that of the others.
MISTAKES = {
    "larger": (SIZE, "all_reduce of float32[8]", FOUR),
    "smaller": (SIZE, "all_reduce of float32[2]", FOUR),
    "dtype": (
        "gave a collective a tensor of a different dtype than its peers",
        "all_reduce of float64[4]",
        FOUR,
    ),
    "gathers_unevenly": (SIZE, "all_gather of float32[3, 5]", "all_gather of float32[2, 5]"),
    "broadcast": (OPERATION, "broadcast of float32[4] with root 0", FOUR),
    "barrier": (OPERATION, "barrier", FOUR),
    "root": (
        "gave a collective a different root than its peers",
        "broadcast of float32[4] with root 1",
        "broadcast of float32[4] with root 0",
    ),
    "skips": (
        "called a collective at a different line than its peers, with another tensor",
        "all_reduce of float32[64]",
        FOUR,
    ),
    "in_a_subgroup": (SIZE, "all_reduce of float32[16]", FOUR),
    "other_order": ("and its peers wait for each other in different groups", FOUR, FOUR),
    "leaves": (OPERATION, "destroy_process_group", FOUR),
    "ddp": (
        OPERATION,
        "all_reduce of float32[]",
        "DistributedDataParallel's all_reduce, for the forward pass",
    ),
}


def pattern(mistake, others="ranks 0, 2"):
    how, odd, usual = map(re.escape, MISTAKES[mistake])
    others = "rank 2" if mistake == "in_a_subgroup" else others
    return rf"{how} \(rank 1: {odd} at unequal.py:\d+; {others}: {usual} at unequal.py:\d+\)"


def assert_named_in_turn(output, mistakes, others="ranks 0, 2"):
    headlines = re.findall(r"^reconvene: (?:\S+ FAILED: )?(rank \d \(local.*)", output, re.MULTILINE)
    assert len(headlines) == len(mistakes), output
    for headline, mistake in zip(headlines, mistakes, strict=True):
        assert re.match(rf"rank 1 \(.*?\) {pattern(mistake, others)}", headline), output
    assert "lost its connection" not in output and "links" not in output


def restarts(mistakes):
    return f"--max-restarts={len(mistakes) - 1}", "--max-backoff=0"


@pytest.mark.slow
@pytest.mark.releases
def test_each_mistake_of_a_plain_script_is_named_with_its_ranks_and_lines(launch):
    mistakes = sorted(MISTAKES, key=lambda name: name == "ddp")
    job = launch("--nproc-per-node=3", *restarts(mistakes), UNEQUAL, *mistakes).ends_with(1)
    assert_named_in_turn(job.err, mistakes)
    report = job.err.rpartition("FAILED")[2]
    assert re.search(r"\| rank 1 at unequal.py:\d+: dist.all_reduce\(loss.detach\(\)\)", report)
    assert "find_unused_parameters=True" in report and "same error" not in report


@pytest.mark.slow
@pytest.mark.releases
def test_a_recovery_names_the_mistake_also_on_a_terminal(launch):
    mistakes = ["barrier", "dtype", "larger"]
    with Terminal() as terminal:
        flags = ("--nproc-per-node=3", *restarts(mistakes))
        launch(*flags, UNEQUAL, "--elastic", *mistakes, **terminal.streams).ends_with(1)
    assert_named_in_turn(terminal.text, mistakes)
    assert "; recovery 2 of 2" in terminal.text and "try: give that tensor the same size" in terminal.text


@pytest.mark.slow
def test_a_mismatch_that_makes_nothing_fail_is_said_too(launch):
    job = launch("--nproc-per-node=2", UNEQUAL, "same_width").ends_with(0)
    assert re.search(r"reconvene: rank 1 .* a different dtype .*int32\[4\].*float32\[4\].*; give", job.err)


def test_gloos_abort_is_a_mismatch_also_in_a_worker_of_which_only_the_output_is_known(launch):
    abort = "[enforce fail at gloo/transport/tcp/pair.cc:456] op.preamble.length <= op.nbytes. 8 vs 4"
    job = launch("--no-python", "sh", "-c", f"echo '{abort}' >&2; ulimit -c 0; kill -ABRT $$").ends_with(134)
    assert re.search(r"FAILED: rank 0 .* was sent a larger tensor(.|\n)*try: .* same size", job.err)


@pytest.mark.slow
def test_no_recovery_is_promised_for_a_mistake(launch):
    job = launch("--nproc-per-node=2", UNEQUAL, "--elastic", "larger").ends_with(1)
    assert_named_in_turn(job.err, ["larger"], others="rank 0")
    assert "--max-restarts" not in job.err


@pytest.mark.slow
def test_every_node_names_a_mismatch_between_nodes_and_also_after_a_hang(fleet):
    mistakes = ["larger", "root"]
    fleet.configure("2", "--hang-timeout=4", *restarts(mistakes))
    for name in "AB":
        fleet.start(name, command=(UNEQUAL, *mistakes), env={"PATIENT": "1"})
    fleet.ends_with(203)
    for job in fleet.agents.values():
        assert_named_in_turn(job.err, mistakes, others="rank 0")
        assert "try: give every rank the same `src`" in job.err


@pytest.fixture
def make(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(SCRIPTS)
    import unequal

    return unequal.make


@pytest.mark.slow
def test_a_launch_from_python_names_them_too(make):
    for mistake, options in [("larger", {}), ("dtype", {"max_restarts": 1})]:
        with pytest.raises(
            rc.GroupError, match=f"^rank 1 of 3 {pattern(mistake)}(.|\n)*\ntry: give"
        ) as caught:
            rc.launch(make, mistake, nproc=3, **options)
        assert caught.value.rank == 1
    assert "after 1 restart that ended in the same error" in str(caught.value)
    with pytest.raises(rc.GroupTimeout, match=pattern("barrier")):
        rc.launch(make, "barrier", nproc=3, timeout=5, env={"PATIENT": "1"})
    with pytest.raises(RuntimeError, match="Expected to have finished reduction") as caught:
        rc.launch(make, "ddp_alone", nproc=3)
    assert caught.value.__cause__.rank == 1


@pytest.mark.slow
def test_workers_in_worlds_of_their_own_are_not_compared(launch, write):
    script = """
        import kit, torch, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(1 + kit.rank()))
    """
    assert "size" not in launch("--nproc-per-node=2", write("sweep.py", script)).ends_with(0).err


@pytest.mark.slow
@pytest.mark.releases
def test_ranks_that_differ_as_they_may_have_no_mismatch_and_notice_nothing(launch, write):
    script = write(
        "healthy.py",
        """
        import os, warnings, kit, torch, torch.distributed as dist
        from reconvene.ipc import status_file
        from reconvene.membership import collectives

        dist.init_process_group("gloo")
        rank = dist.get_rank()
        own = dist.new_subgroups(1)[0]
        dist.all_reduce(torch.ones(1 + rank), group=own)
        for _ in range(3):
            dist.recv(torch.ones(1), 1) if rank == 0 else dist.send(torch.ones(1), 0) if rank == 1 else None
        dist.monitored_barrier()
        dist.broadcast(torch.ones(2, 3) if rank else torch.ones(6), 0)
        dist.all_to_all_single(torch.ones(6), torch.ones(3 + 3 * rank), [1, 2, 3], [1 + rank] * 3)
        dist.all_gather_object([None] * 3, "x" * rank)
        dist.gather(torch.ones(1), None if rank else [torch.ones(1) for _ in range(3)])
        dist.scatter(torch.ones(1), None if rank else [torch.ones(1) for _ in range(3)])
        model = torch.nn.BatchNorm1d(2)
        model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        with model.join():
            for _ in range(1 + rank):
                model(torch.ones(2, 2)).sum().backward()

        graphs = []
        @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
        def step(batch):
            batch = batch + 1
            dist.barrier()
            dist.all_reduce(batch)
            return batch
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            assert step(torch.ones(1)).item() == 6
        assert not [each for each in map(str, warned) if "reconvene/" in each or "_get_" in each]
        traced = [str(node.meta.get("stack_trace")) for graph in graphs for node in graph.graph.nodes]
        assert graphs and "reconvene/" not in "".join(traced)

        class Subclass(dist.ProcessGroup):
            def barrier(self, *arguments):
                return super().barrier(*arguments)
        for call in (lambda group: group.barrier(), lambda group: group.allreduce([torch.ones(1)])):
            try:
                call(Subclass(0, 1))
            except RuntimeError as error:
                assert not isinstance(error, RecursionError)

        dist.barrier()
        reader = status_file.StatusReader(os.environ[status_file.STATUS_FILE_VARIABLE])
        kit.record(calls=reader.collectives)
        """,
    )
    records = launch("--nproc-per-node=3", script).ends_with(0).by_rank()
    logs = [RankLog(rank, 0, "", 0, collectives.pack(each["calls"])) for rank, each in enumerate(records)]
    assert collectives.first_mismatch(logs, blocked={0, 1, 2}, lingering=()) == []
    calls = [collectives.unpack(each.packed) for each in logs]
    assert len({(each[-1].number, each[-1].operation) for each in calls}) == 1
    assert {"all_to_all", "gather", "scatter", DDP_BACKWARD} < {call.operation for call in calls[0]}


def logs_of(*ranks):
    """Each rank is given by words such as `3:barrier:h`: a number, an operation, and perhaps a group."""

    def record(number, operation, group="g"):
        return int(number), f"{'' if operation == DESTRUCTION else group}\t0:3:1\t{operation}"

    packed = (collectives.pack(record(*word.split(":")) for word in words.split()) for words in ranks)
    return [RankLog(rank, rank, "", 0, each) for rank, each in enumerate(packed)]


@pytest.mark.parametrize(
    ("ranks", "blocked", "odd"),
    [
        pytest.param(["0:a 1:b", "0:a"], {0, 1}, None, id="one is behind"),
        pytest.param(["0:a 2:b", "0:a 1:c 2:b"], {0, 1}, None, id="one has made it in C++"),
        pytest.param(["0:a 1:b", "0:a 1:a"], {0, 1}, 0, id="of two, the one that is new to it"),
        pytest.param(["0:a 1:b", "0:b 1:a", "0:a 1:a"], set(), 1, id="the first of two"),
        pytest.param(["0:backward", "0:backward 0:a"], {0, 1}, 1, id="no gradients"),
        pytest.param(["0:backward", "0:backward 0:a"], {1}, None, id="one has yet to get there"),
        pytest.param(["0:backward 3:a 4:backward", "4:backward 6:a"], {0, 1}, 1, id="too few buckets"),
        pytest.param(["0:backward 3:a 4:backward", "4:backward 7:a"], {0, 1}, None, id="all buckets"),
        pytest.param(["0:a 1:a", f"0:a 0:{DESTRUCTION}"], {0}, 1, id="one has left"),
        pytest.param(["0:a 1:a", f"0:a 0:{DESTRUCTION}"], {0, 1}, None, id="one has left after failing"),
        pytest.param(["0:backward 3:a", f"0:backward 0:{DESTRUCTION}"], {0}, 1, id="left after a step"),
        pytest.param(["0:backward 3:backward", f"0:backward 0:{DESTRUCTION}"], {0}, 1, id="one step less"),
        pytest.param(["0:a 0:a:h", "0:a 1:a", "0:a 1:a"], {0, 1, 2}, 0, id="two groups in another order"),
        pytest.param(["0:a 1:a 0:a:h", "0:a 1:a"], {0, 1}, None, id="one is behind in two groups"),
        pytest.param(["0:a 0:a:h", "0:a 1:a"], {1}, None, id="one is not blocked in its group"),
        pytest.param(["0:backward", f"0:backward 0:{DESTRUCTION}"], {0}, None, id="both in the last step"),
    ],
)
def test_which_rank_is_the_odd_one(ranks, blocked, odd):
    logs = logs_of(*ranks)
    sides = collectives.first_mismatch(logs, blocked=blocked, lingering=set(range(len(ranks))) - blocked)
    assert (sides[0][0].logs[0].rank if sides else None) == odd


def test_a_damaged_log_reads_as_none():
    packed = logs_of("0:a")[0].packed
    assert [collectives.unpack(each) for each in (b"", b"x", packed[:8], packed[::-1])] == [[]] * 4
