"""What agents make of their workers' word on the state."""

import signal

import pytest

HELPERS = """
    from reconvene.recovery import runtime
    from reconvene.recovery.errors import Interrupted

    rc.init()
    kit.record(event="start")
    tell, agent = runtime.current().update_status, runtime.current().agent

    def give_up(**status):
        tell(**status)
        agent.wait_for_end()
        raise Interrupted
"""


def test_all_workers_start_again_for_free_and_a_size_that_cannot_be_had_ends_the_job(run):
    job = run(2, text=HELPERS + """
    signal.signal(signal.SIGTERM, signal.SIG_IGN if rc.slot() else signal.SIG_DFL)

    @rc.elastic
    def train(state):
        kit.record(event="enter", generation=rc.generation(), restarts=kit.restarts())
        total(1)
        if rc.generation() > 1:
            give_up(required_size=3, size_reason="state.own differs by rank")
        if rc.slot():
            give_up(needs_restart=True)
        total(1)

    train(rc.State())
    """)  # fmt: skip
    job.ends_with(2)
    entries = sorted((each["generation"], each["restarts"]) for each in job.events("enter"))
    assert entries == [(1, 0), (1, 0), (2, 0), (2, 0)] and len(job.events("start")) == 4
    assert "so all restart" in job.err and "FAILED" not in job.err and "SIGKILL" not in job.err
    assert "needs exactly 3 workers, as state.own differs by rank; --nnodes=1 with 2 workers" in job.err


@pytest.mark.slow
def test_the_size_and_the_slots_outlast_all_workers_and_a_drain_is_announced(fleet, script):
    command = [script(HELPERS + """
    @rc.elastic
    def train(state):
        size = dict(required_size=2, size_reason="state.own differs by rank")
        if total(1) != 2:  # A node that had not healed yet would be the one to sit out.
            give_up(**size)
        tell(holds_commits=True, can_heal=False, **size)
        kit.record(event="enter", slot=rc.slot(), size=total(1))
        while not total(int(os.path.exists("done"))):
            state.commit()
            time.sleep(0.01)

    state = rc.State()
    state.on_stop(lambda: kit.record(event="stop", leaving=agent.is_node_leaving))
    train(state)
    """)]  # fmt: skip
    fleet.configure("1:3", "--rdzv-conf=last_call_timeout=30")
    a, b, c = (fleet.start(name, command=command) for name in "ABC")
    c.wait_for("this node is a spare; the job needs exactly 2 workers")
    b.wait_for('"enter"')
    a.signal(signal.SIGTERM)
    assert [each["leaving"] for each in fleet.agents.pop("A").ends_with(143).events("stop")] == [True]
    b.wait_for('"enter"', times=2)
    c.wait_for('"enter"')
    fleet.kill("C")
    b.wait_for("waiting for more nodes: 1 of 2 workers here")
    fleet.start("A", command=command).wait_for('"enter"')
    fleet.finish()
    assert [(each["slot"], each["size"]) for each in b.events("enter")] == [(1, 2)] * 3
    assert [each["leaving"] for each in b.events("stop")] == [False]
    assert len({each["pid"] for each in b.events("enter")}) == 3


@pytest.mark.slow
def test_rank_0_has_always_begun_as_rank_0_unless_it_alone_holds_the_state(fleet, script):
    command = [script("""
    rc.init()
    first_rank = dist.get_rank()

    @rc.elastic
    def train(state):
        kit.record(event="enter", rank=dist.get_rank(), first=first_rank, size=total(1), steps=state.steps)
        while not total(int(os.path.exists("done"))):
            state.steps += 1
            state.commit()
            if state.steps == 3:
                kit.record(event="under way")
            time.sleep(0.01)

    train(rc.State(steps=0))
    """)]  # fmt: skip
    fleet.configure("1:3", "--rdzv-conf=last_call_timeout=30", "--min-workers=1")
    _, b, c = (fleet.start(name, command=command) for name in "ABC")
    c.wait_for("under way")
    fleet.kill("A")
    b.wait_for('"size": 2')
    c.wait_for('"size": 2')
    b.signal(signal.SIGTERM)
    fleet.agents.pop("B").ends_with(143)
    c.wait_for('"size": 1')
    fleet.finish()
    assert [(each["rank"], each["first"]) for each in b.events("enter")] == [(1, 1), (0, 0)]
    entries = c.events("enter")
    assert [each["rank"] for each in entries] == [2, 1, 0] and entries[0]["pid"] == entries[1]["pid"]
    assert entries[2]["steps"] >= entries[1]["steps"] >= 2
    assert b.err.count("takes rank 0, as the one there has skipped") == 1
