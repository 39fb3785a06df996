"""What differs by rank stays with its slot, and replication is checked."""

import random

import numpy
import pytest
import torch
import torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader

import reconvene as rc
from reconvene.recovery import replication
from reconvene.recovery.flat_values import flatten
from reconvene.recovery.memory.files import CommitFile
from reconvene.testing import kill
from tests.support import total

LARGE = 300  # A square matrix of this width is kept once a node.


def here():
    """A moment for a fault."""


def draws(state):
    own = torch.rand(1, generator=state.noise).item(), state.dice.random()
    return [*own, torch.rand(1).item(), random.random(), numpy.random.rand()]


def seeded_by_rank():
    seed = 100 + dist.get_rank()
    torch.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed)
    return rc.State(noise=torch.Generator().manual_seed(seed), dice=random.Random(seed), drawn=[])


@pytest.mark.parametrize("victims", [[1], [0, 1, 2]], ids=["one dies", "all die"])
def test_generators_and_plain_values_stay_with_their_slots(distributed, victims):
    @rc.elastic
    def train(state):
        while state.commits < 6:
            total(1)
            state.drawn.append(draws(state))
            if state.commits == 3 and rc.generation() == 1:
                here()
            state.commit()
        return state.drawn

    def function():
        drawn, undisturbed = train(seeded_by_rank()), seeded_by_rank()
        assert drawn == [draws(undisturbed) for _ in range(6)]
        return drawn[0]

    firsts = distributed(3, max_restarts=3, faults=[kill(each, before=here) for each in victims]).run(
        function
    )
    assert all(len(set(column)) == 3 for column in zip(*firsts, strict=True))


@pytest.mark.parametrize(
    "fault",
    # Each call writes five headers: at its entry, at its three commits and at its return.
    [kill(1, before=here), kill(1, before=CommitFile.write_header, call=11)],
    ids=["outside", "as the next call makes its first copy"],
)
def test_a_death_between_two_calls_goes_back_into_the_first_for_a_ranks_own_values(
    distributed, tmp_path, fault
):
    @rc.elastic
    def train(state):
        while state.steps < 3 * (state.epoch + 1):
            state.steps += total(1) // 2
            state.mine += 1 + dist.get_rank()
            state.commit()
            with open(tmp_path / f"steps {rc.slot()}", "a") as file:
                file.write(str(state.steps))

    def function():
        state = rc.State(epoch=0, steps=0, mine=0)
        while state.epoch < 3:
            train(state)
            state.epoch += 1
            if state.epoch == 2 and rc.generation() == 1:
                here()
        return state.steps, state.mine, state.commits

    assert distributed(2, max_restarts=1, faults=[fault]).run(function) == [(9, 9, 9), (9, 18, 9)]
    assert (tmp_path / "steps 1").read_text() == "123456789"


class Rows(torch.utils.data.IterableDataset):
    def __init__(self):
        self.row = dist.get_rank()

    def __iter__(self):
        while self.row < 40:
            self.row += dist.get_world_size()
            yield self.row - dist.get_world_size()

    def state_dict(self):
        return {"row": self.row}

    def load_state_dict(self, saved):
        self.row = saved["row"]


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("loaders", [0, 1])
def test_each_ranks_stateful_data_loader_goes_on_where_it_was(distributed, loaders):
    @rc.elastic
    def train(state):
        for rows in state.loader:
            if state.commits == 6 and rc.generation() == 1:
                here()
            dist.all_reduce(counts := torch.bincount(rows, minlength=40))
            state.seen += counts
            state.commit()
        return state.seen.tolist(), rc.generation()

    def function():
        loader = StatefulDataLoader(Rows(), batch_size=2, num_workers=loaders)
        return train(rc.State(loader=loader, seen=torch.zeros(40)))

    assert distributed(2, max_restarts=1, faults=[kill(1, before=here)]).run(function) == [([1] * 40, 2)] * 2


@pytest.mark.slow
def test_a_plain_value_that_rank_0s_replaces_at_the_first_entry_is_named(run):
    text = """
    rc.init()
    state = rc.State(todo=[dist.get_rank()], step=0, noise=torch.Generator().manual_seed(dist.get_rank()))
    rc.elastic(lambda state: kit.record(event="enter", todo=state.todo))(state)
    """
    job = run(2, text=text).ends_with(0)
    assert [each["todo"] for each in job.events("enter")] == [[0], [0]]
    assert job.err.count("the ranks have made state.todo differently, and all begin with rank 0's") == 1


@pytest.mark.parametrize("where", ["everywhere", "in one number"])
def test_modules_that_drift_apart_are_found_out_and_then_kept_for_each_slot(distributed, where):
    def function():
        model = torch.nn.Linear(LARGE, LARGE, dtype=torch.float64).requires_grad_(False)
        for parameter in model.parameters():
            parameter.zero_()
        drifting = [*model.parameters()] if where == "everywhere" else [model.weight[7, 7]]

        @rc.elastic
        def train(state):
            while state.steps_since < 3:
                for tensor in drifting:
                    tensor += dist.get_rank()
                state.steps_since += total(int(("", "model") in state._state_store.diverged)) == 2
                state.commit()
            total(1)
            here()
            total(1)
            return (drifting[0].mean() / state.commits).item(), rc.generation()

        return train(rc.State(model=model, steps_since=0))

    assert distributed(2, max_restarts=1, faults=[kill(1, before=here)]).run(function) == [(0, 2), (1, 2)]


def test_ranks_that_commit_far_apart_go_back_to_one_commit_that_all_have_made(distributed, tmp_path):
    @rc.elastic
    def train(state):
        while rc.generation() == 1 and total(int(state._state_store.is_per_rank)) < 2:
            state.count += 1 + dist.get_rank()
            state.commit()
        if rc.generation() == 1:
            for _ in range(0 if dist.get_rank() else 9):
                state.count += 1
                state.commit()
            total(1)
            here()
            total(1)
        return state.count / state.commits, total(state.commits) == 2 * state.commits

    results = distributed(2, max_restarts=1, faults=[kill(1, before=here)]).run(
        lambda: train(rc.State(count=0))
    )
    assert results == [(1, True), (2, True)]


def test_a_rollback_gathers_a_large_model_from_the_nodes_workers_and_lets_the_global_generators_go_on(
    distributed,
):
    def function():
        model = torch.nn.Sequential(*(torch.nn.Linear(LARGE, LARGE) for _ in range(3))).requires_grad_(False)
        model.register_buffer("cache", torch.zeros(1 + dist.get_rank()), persistent=False)

        @rc.elastic
        def train(state):
            state.commit()
            committed, drawn = [each.clone() for each in model.parameters()], set()
            for _ in range(2):
                for parameter in model.parameters():
                    parameter.add_(1)
                drawn.add(torch.rand(1).item())
                state.rollback()
            torch.testing.assert_close(list(model.parameters()), committed, rtol=0, atol=0)
            return len(drawn), max(file.size for file in state._state_store.memory.node.own)

        return train(rc.State(model=model))

    for tries, size in distributed(3, max_restarts=1).run(function):
        assert tries == 2 and size < 1.3 * 4 * LARGE**2


@pytest.mark.slow
def test_a_job_keeps_its_size_for_a_value_that_cannot_be_divided_and_says_why(fleet, script):
    path = script("""
        rc.init()

        @rc.elastic
        def train(state):
            kit.record(event="enter", size=dist.get_world_size())
            while not total(int(os.path.exists("done"))):
                state.mine += 1 + kit.rank()
                state.commit()
                if state.commits % 20 == 0:
                    kit.record(event="commits")
                time.sleep(0.01)
            kit.record(event="end", share=state.mine / state.commits)

        train(rc.State(mine=0))
        """)
    fleet.configure("1:2")
    first, second = (fleet.start(name, command=[path]) for name in "AB")
    second.wait_for('"commits"')
    fleet.kill("B")
    first.wait_for("state.mine differs by rank")
    third = fleet.start("C", command=[path])
    third.wait_for('"commits"')
    fleet.finish()
    assert {each["size"] for each in first.events("enter")} == {2}
    assert [job.events("end")[0]["share"] for job in (first, third)] == [1, 2]


@pytest.mark.slow
def test_a_new_slot_takes_a_generator_that_all_share_and_keeps_one_that_is_its_own(fleet, script):
    path = script("""
        rc.init()
        shared, own = (torch.Generator().manual_seed(seed) for seed in (5, 100 + rc.slot()))

        @rc.elastic
        def train(state):
            while True:
                drawn = [torch.rand(1, generator=each).item() for each in (shared, own)]
                kit.record(event=f"size {dist.get_world_size()}", drawn=drawn)
                if total(1) == 2:
                    return
                state.commit()
                time.sleep(0.05)

        train(rc.State(shared=shared, own=own))
        """)
    fleet.configure("1:2", "--rdzv-conf=last_call_timeout=0")
    first = fleet.start("A", command=[path])
    first.wait_for("size 1")
    second = fleet.start("B", command=[path])
    fleet.ends_with(0)
    ours, theirs = (job.events("size 2")[0]["drawn"] for job in (first, second))
    assert ours[0] == theirs[0] and ours[1] != theirs[1]
    assert theirs[1] == torch.rand(1, generator=torch.Generator().manual_seed(101)).item()


def digest(value):
    return replication.digest(flatten(("kind", value, [])))


def test_equal_values_have_one_digest_however_they_were_made():
    word, numbers = "".join(["a", "b"]), torch.arange(5000.0)
    assert digest([word, word, {8, 0}]) == digest(["ab", "".join(["a", "b"]), {0, 8}])
    assert digest(numbers.view(50, 100).t()) == digest(numbers.view(50, 100).t().contiguous())
    assert digest(numbers[1:]) == digest(numbers[1:].clone())
    unequal = [numbers, numbers.flip(0), numbers + (numbers == 17), numbers + (numbers == 4999), 1, 2, {1: 2}]
    assert len(set(map(digest, unequal))) == len(unequal)


def test_tensors_whose_rows_or_signs_differ_have_different_checksums():
    table = torch.arange(4096, dtype=torch.float64).view(4, 1024)
    assert len({replication.checksum([each]) for each in (table, table[[0, 2, 1, 3]], -table)}) == 3
