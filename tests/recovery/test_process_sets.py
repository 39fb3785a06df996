"""Sets that shrink, empty and fill again, and the state that belongs to them."""

import os
import signal

import pytest

from tests.support import until
from tests.support.fleet import WAIT_FOR_ALL


@pytest.mark.parametrize("victim", [1, 2])  # No generation begins without rank 0.
@pytest.mark.parametrize(
    "work", ["time.sleep(0.05)", "pair.included() and total(1, pair.group)"], ids=["sleep", "use"]
)
@pytest.mark.slow
def test_a_set_shrinks_to_its_survivors_and_a_replacement_inherits_the_place(run, tmp_path, victim, work):
    job = run(3, "--max-restarts=1", "--min-workers=2", text=f"""
        rc.init()
        single, pair = rc.ProcessSet([1]), rc.ProcessSet([0, 2])
        kit.record(event="start", slot=rc.slot(), paired=pair.included())
        if kit.restarts():
            kit.wait_for("replace")

        @rc.elastic
        def train(state):
            sums = [total(rc.slot(), each.group) if each.included() else None for each in (single, pair)]
            ranks = [single.ranks, pair.ranks]
            kit.record(event="enter", slot=rc.slot(), sums=sums, ranks=ranks, active=single.active)
            while rc.generation() < 3:
                {work}
                state.commit()

        train(rc.State())
        """)  # fmt: skip
    job.wait_for('"enter"', times=3)
    pids = {record["slot"]: record["pid"] for record in job.events("enter")}
    os.kill(pids.pop(victim), signal.SIGTERM)
    job.wait_for('"enter"', times=5)
    (tmp_path / "replace").touch()
    entries = job.ends_with(0).events("enter")

    ranks, pair_sum = {1: ([[], [0, 1]], 2), 2: ([[1], [0]], 0)}[victim]
    assert {record["slot"]: record["pid"] for record in entries[3:5]} == pids
    for record in entries[3:5]:
        assert (record["ranks"], record["active"]) == (ranks, victim != 1)
        assert record["sums"] == ([1, None] if record["slot"] == 1 else [None, pair_sum])
    assert [record["ranks"] for record in entries[5:]] == [[[1], [0, 2]]] * 3
    assert (job.events("start")[-1]["slot"], job.events("start")[-1]["paired"]) == (victim, victim != 1)


@pytest.mark.parametrize(
    ("saving", "value", "origin"), [(True, 2, "checkpoint"), (False, 0, "its first values")]
)
@pytest.mark.slow
def test_the_state_of_an_emptied_set_starts_again_and_says_so(run, saving, value, origin):
    job = run(2, "--max-restarts=1", text=f"""
        rc.init()
        state = rc.State(steps=0)
        ours = state.part(rc.ProcessSet([1]), value=0)
        if {saving}:
            state.checkpoint_to("saved", every_commits=2)

        @rc.elastic
        def train(state):
            while state.steps < 3:
                state.steps += 1
                ours.value += 1
                state.commit()
            if {saving}:
                kit.wait_for("saved/commit-000000002")
            total(1)
            if rc.slot() == 1 and once("died"):
                for file in state._state_store.memory.node.own:  # As if with its node and its mirror.
                    file.erase()
                die()
            total(1)

        train(state)
        kit.record(event="end", steps=state.steps, value=ours.value)
        """).ends_with(0)  # fmt: skip
    assert [(each["steps"], each["value"]) for each in job.events("end") if each["RANK"] == "1"] == [
        (3, value)
    ]
    assert f"no member of ProcessSet([1]) has survived, so its state starts again from {origin}" in job.err


@pytest.mark.slow
def test_a_rule_gives_one_set_per_host_and_a_new_node_inherits_vacant_slots(fleet, script):
    command = [script("""
        rc.init()
        local, second = rc.ProcessSet.per_host(), rc.ProcessSet([2, 3])
        before = second.included()

        @rc.elastic
        def train(state):
            sets = dict(local=local.ranks, sum=total(rc.slot(), local.group), second=second.ranks)
            kit.record(event="enter", size=total(1), was=before, **sets)
            while not total(int(os.path.exists("done"))):
                time.sleep(0.02)
                state.commit()

        train(rc.State())
        """)]  # fmt: skip

    def latest(name, size):
        def found():
            records = fleet.agents[name].events("enter")[-2:]
            return [record["size"] for record in records] == [size] * 2 and records[0]

        record = until(found, fleet.__repr__)
        return record["local"], record["sum"], record["was"], record["second"]

    fleet.configure("2:3", "--nproc-per-node=2", WAIT_FOR_ALL)
    for name in "ABC":
        fleet.start(name, command=command)
    assert latest("B", 6) == ([2, 3], 5, True, [2, 3])
    fleet.kill("B")
    assert latest("C", 4) == ([2, 3], 9, False, [])
    fleet.start("D", command=command)
    assert latest("D", 6) == ([4, 5], 5, True, [4, 5])
    fleet.finish()


@pytest.mark.slow
def test_sets_that_have_drifted_apart_are_named(run):
    job = run(3, "--max-restarts=1", text="""
        rc.init()
        state = rc.State()
        state.part(rc.ProcessSet([0, 1]), value=0)
        state.part(rc.ProcessSet([2]), value=0)

        @rc.elastic
        def train(state):
            if rc.generation() == 1:
                for _ in range(9 if rc.slot() == 2 else 3):
                    state.commit()
                kit.meet("committed")
                rc.slot() or die()
            total(1)

        train(state)
        """).ends_with(0)  # fmt: skip
    assert "no commit in common; continuing with the shared state at 9, ProcessSet([0, 1]) at 3" in job.err
