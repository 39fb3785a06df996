"""What each rank holds after a recovery."""

import os

import pytest
import torch
import torch.distributed as dist

import reconvene as rc
from reconvene.testing import kill
from tests.support import total, until


def here():
    """A moment for a fault."""


def test_a_death_after_the_others_have_finished_still_has_a_donor(distributed):
    @rc.elastic
    def train(state):
        while state.steps < 3:
            state.steps += 1
            state.work.append(total(1))
            state.commit()
        store = dist.distributed_c10d._get_default_store()
        if rc.slot():
            store.add("finished", 1)
        else:
            until(lambda: store.add("finished", 0) == 2, "the others to finish")
            here()
        return state.work, rc.generation()

    group = distributed(3, max_restarts=1, faults=[kill(0, before=here)])
    assert group.run(lambda: train(rc.State(steps=0, work=[]))) == [([3, 3, 3], 2)] * 3


def test_the_highest_commit_heals_even_if_its_donor_dies_while_healing(distributed, tmp_path):
    def joined():
        pass

    @rc.elastic
    def train(state):
        if rc.generation() == 1:
            for _ in range(rc.slot() + 1):
                state.first += 1
                state.second += 1
                state.commit()
            (tmp_path / f"committed {rc.slot()}").touch()
            until(lambda: len(list(tmp_path.glob("committed*"))) == 4, "all to commit")
            here()
            dist.barrier()
        joined()
        total(1)

    def function():
        (tmp_path / f"start {rc.slot()} {os.getpid()}").touch()
        train(state := rc.State(first=torch.zeros(9), second=torch.zeros(9)))
        return state.first.mean().item(), state.second.mean().item(), state.commits

    faults = [kill(0, before=here), kill(3, before=dist.isend, call=2), kill(3, before=joined)]
    assert distributed(4, max_restarts=9, faults=faults).run(function) == [(4, 4, 4)] * 4
    assert sorted(path.name.split()[1] for path in tmp_path.glob("start*")) == list("0012333")


def test_a_failure_during_evaluation_leaves_no_rank_in_eval_mode_or_half_way_through(distributed):
    def function():
        model, validation = torch.nn.Linear(1, 1), rc.ElasticLoader(range(12), 4)

        @rc.elastic
        def train(state):
            modes = [model.training, model.bias.requires_grad]
            model.bias.requires_grad_(False)
            state.commit()
            model.eval()
            return modes, sum(total(int(batch.sum())) for batch in validation)

        return train(rc.State(model=model))

    assert (
        distributed(2, max_restarts=1, faults=[kill(1, after=total)]).run(function)
        == [([True, False], 66)] * 2
    )


def test_sets_that_are_added_and_removed_while_running_follow_the_commits(distributed):
    def function():
        first, used = rc.ProcessSet([0, 1]), []

        @rc.elastic
        def train(state):
            if state.steps == 0:
                first.remove()
                state.added = rc.ProcessSet([1, 2])
                state.steps += 1
                state.commit()
            total(1)
            if state.added.included():
                used.append((total(1, state.added.group), first.active))
            total(1)
            state.added.remove()
            here()
            total(1)
            with pytest.raises(rc.RecoveryError, match=r"^ProcessSet\(\[1, 2\]\) has been removed$"):
                _ = state.added.group

        train(rc.State(steps=0))
        return used

    results = distributed(3, max_restarts=1, faults=[kill(2, before=here)]).run(function)
    assert results == [[], [(2, False)] * 2, [(2, False)]]


def test_a_sets_state_is_healed_from_its_members_at_a_commit_that_all_have(distributed, tmp_path):
    def function():
        low, high = rc.ProcessSet([0, 1]), rc.ProcessSet([2, 3])
        state = rc.State(steps=0)
        ours = state.part(low if low.included() else high, value=torch.tensor(100 * rc.slot()))

        @rc.elastic
        def train(state):
            if rc.generation() == 1:
                for _ in range(3 if low.included() else 2):
                    state.steps += 1
                    ours.value += 1
                    state.commit()
                (tmp_path / str(rc.slot())).touch()
                until(lambda: len(os.listdir(tmp_path)) == 4, "all to commit")
                here()
            total(1)
            return state.steps, int(ours.value)

        return train(state)

    results = distributed(4, max_restarts=1, faults=[kill(2, before=here)]).run(function)
    assert results == [(2, 2), (2, 2), (2, 202), (2, 202)]
