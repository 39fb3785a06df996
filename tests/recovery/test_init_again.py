"""`rc.init` after `destroy_process_group`, as in a sweep."""

import sys

import pytest

SWEEP = """
    from reconvene.recovery import runtime

    @rc.elastic
    def train(state):
        while state.steps < 4:
            if (trial, state.steps, rc.slot()) == (int(os.environ.get("DIES_IN", -1)), 2, 1) and once("died"):
                die()
            state.sum += total(1, everyone.group)
            state.steps += 1
            state.commit()

    rc.init()
    os.environ.setdefault("RANK", "0")
    kit.record(event="start")
    everyone = rc.ProcessSet([0, 1])
    dist.destroy_process_group()
    for trial in range(2):
        released = []
        runtime.current().before_teardown(lambda: released.append(dist.is_initialized()))
        rc.init()
        group = dist.group.WORLD
        rc.init()
        assert released == [False] and group is dist.group.WORLD
        del group
        state = rc.State(steps=0, sum=0)
        state.checkpoint_to(f"trial {trial}")
        train(state)
        kit.record(event="end", trial=trial, sum=state.sum, size=total(1))
        dist.destroy_process_group()
"""


def results(job):
    return {(each["trial"], each["sum"], each["size"]) for each in job.ends_with(0).events("end")}


@pytest.mark.parametrize(("dies_in", "starts"), [(0, 3), (1, 4)])
@pytest.mark.slow
def test_a_sweep_survives_a_death_in_either_trial(run, tmp_path, dies_in, starts):
    job = run(2, "--max-restarts=1", text=SWEEP, env={"DIES_IN": str(dies_in)})
    assert results(job) == {(0, 8, 2), (1, 8, 2)} and len(job.events("start")) == starts
    assert len(list(tmp_path.glob("trial */commit-000000004"))) == 2


@pytest.mark.parametrize(
    ("words", "size"), [((), 1), (("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"), 2)]
)
@pytest.mark.slow
def test_a_sweep_runs_without_an_agent(launch, script, words, size):
    job = launch(script(SWEEP), launcher=[sys.executable, *words])
    assert results(job) == {(0, 4 * size, size), (1, 4 * size, size)}


def test_a_death_while_the_new_group_forms_is_recovered_from(run):
    job = run(2, "--max-restarts=1", text="""
    rc.init()
    kit.record(event="start")
    dist.destroy_process_group()
    if rc.slot() and once("died"):
        kit.wait_for("forming")
        die()
    if not rc.slot():
        touch_once_blocked("forming", inside="reconvene/recovery/")
    rc.init()

    @rc.elastic
    def train(state):
        kit.record(event="enter", size=total(1))
        dist.destroy_process_group()
        try:
            rc.init()
        except rc.RecoveryError as error:
            kit.record(event="refused", error=str(error))

    train(rc.State())
    """)  # fmt: skip
    assert [each["size"] for each in job.ends_with(0).events("enter")] == [2, 2]
    assert ["outside the elastic function" in each["error"] for each in job.events("refused")] == [True] * 2
    assert len(job.events("start")) == 3 and job.err.count(" 1 of 1") == 1
