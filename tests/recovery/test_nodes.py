"""Nodes that join, leave and are preempted while their workers commit."""

import collections
import signal

import pytest

from tests.scripts import living
from tests.support import SCRIPTS, until
from tests.support.fleet import WAIT_FOR_ALL

REGRESSION = SCRIPTS / "regression.py"


def enters(fleet, name, size):
    until(
        lambda: [each["size"] for each in fleet.agents[name].events("enter")[-1:]] == [size], fleet.__repr__
    )


@pytest.mark.slow
def test_resizing_in_mid_epoch_with_prefetching_loses_and_repeats_no_sample(fleet, assert_undisturbed):
    def start(name):
        jobs.append(
            fleet.start(name, command=[REGRESSION], env={"LOADERS": "2", "VERBOSE": "1", "PAUSE": "0.1"})
        )

    def train_with(size):
        enters(fleet, "C", size)
        fleet.agents["C"].wait_for('"event": "step"', times=len(fleet.agents["C"].events("step")) + 3)

    jobs = []
    fleet.configure("2:4", WAIT_FOR_ALL)  # The first ranks are to go by name.
    for name in "ABCD":
        start(name)
    train_with(4)
    fleet.kill("A")
    train_with(3)
    fleet.agents["D"].signal(signal.SIGTERM)
    fleet.agents.pop("D").ends_with(143)
    train_with(2)
    for name in "AD":
        start(name)
    train_with(4)
    fleet.agents["C"].wait_for('"step": 43,')
    fleet.finish()

    by_step = collections.defaultdict(lambda: collections.defaultdict(list))
    for record in (record for job in jobs for record in job.events("step")):
        by_step[record["step"]][record["generation"]] += record["samples"]
    # A step that was cut short is made again. Or it counts, although one rank did not live to say so.
    batches = [set().union(*tries.values()) for _, tries in sorted(by_step.items())]
    seen = [index for batch in batches[21:42] for index in batch]
    assert len(seen) == len(set(seen)) > 1001 - 50 and all(len(batch) <= 50 for batch in batches)
    assert len([tries for tries in by_step.values() if len(tries) > 1]) <= 1, (
        "a goodbye or a join cost a step"
    )
    assert [len(job.events("start")) for job in jobs] == [1, 2, 1, 1, 1, 1], "only B, as rank 0"
    assert_undisturbed(*jobs)


@pytest.mark.slow
def test_a_joiner_sets_up_while_the_rest_train_and_no_uncommitted_work_is_lost(fleet, script):
    command = [script("""
        rc.init()
        if rc.generation() > 1:
            kit.wait_for("set up")

        @rc.elastic
        def train(state):
            kit.record(event="enter", size=total(1))
            while dist.get_world_size() < 2 or not state.steps:
                kit.record(event="step", step=state.steps, generation=rc.generation())
                state.steps += 1
                time.sleep(0.01)
                if state.steps % 25 == 0:
                    state.commit()

        train(state := rc.State(steps=0))
        kit.record(event="end", steps=state.steps)
        """)]  # fmt: skip
    fleet.configure("1:2", "--rdzv-conf=last_call_timeout=0")
    first = fleet.start("A", command=command)
    first.wait_for('"step"')
    fleet.start("B", command=command)
    first.wait_for('"generation": 2', times=30)
    fleet.tell("set up")
    fleet.ends_with(0)
    steps = [record["step"] for record in first.events("step")]
    assert steps == list(range(fleet.agents["B"].events("end")[0]["steps"]))


@pytest.mark.slow
def test_a_fixed_size_job_keeps_its_workers_while_it_waits_for_a_new_node(fleet, assert_undisturbed):
    fleet.configure(2)
    for name in "AB":
        fleet.start(name, command=[REGRESSION], env={"PAUSE": "0.01"})
    enters(fleet, "A", 2)
    fleet.kill("B")
    fleet.agents["A"].wait_for("waiting for more nodes")
    fleet.start("C", command=[REGRESSION], env={"PAUSE": "0.01"})
    enters(fleet, "C", 2)
    fleet.finish()
    assert len(fleet.agents["A"].events("start")) == 1
    assert_undisturbed(*fleet.agents.values())


STOPPING = """
    rc.init()
    state = rc.State(steps=0)
    state.checkpoint_to("saved")

    @state.on_stop
    def save_more():
        time.sleep(float(os.environ["SAVING"]))
        kit.record(event="saved", steps=state.steps, total=total(state.steps))

    @rc.elastic
    def train(state):
        kit.record(event="enter", size=total(1), steps=state.steps)
        while not os.path.exists("done"):
            time.sleep(0.01 * (1 + rc.slot()))
            state.steps += 1
            state.commit()

    try:
        train(state)
    finally:
        kit.record(event="cleaned up")
"""


@pytest.mark.parametrize(
    ("nnodes", "signum", "saving"),
    [("2", signal.SIGTERM, 45), ("1:2", signal.SIGUSR1, 0)],
    ids=["TERM", "chosen"],
)
@pytest.mark.slow
def test_all_stop_at_one_commit_and_save_within_the_grace(fleet, script, tmp_path, nnodes, signum, saving):
    fleet.configure(nnodes, "--shutdown-timeout=120", "--checkpoint-signal=USR1", "--nproc-per-node=2")
    agents = [fleet.start(name, command=[script(STOPPING)], env={"SAVING": str(saving)}) for name in "AB"]
    agents[1].wait_for('"enter"', times=2)
    told = agents[1].processes() if signum == signal.SIGUSR1 else [agents[1].process]
    living.each_of(told, lambda process: process.send_signal(signum))
    fleet.ends_with(128 + signum)
    saves = [(record["steps"], record["total"]) for agent in agents for record in agent.events("saved")]
    steps = saves[0][0]
    assert saves == [(steps, 4 * steps)] * 4 and [len(agent.events("cleaned up")) for agent in agents] == [
        2,
        2,
    ]
    assert [path.name for path in (tmp_path / "saved").glob("*commit-*")] == [f"commit-{steps:09}"]

    fleet.tell("done")
    again = [fleet.start(name, "--nproc-per-node=1", command=["train.py"]) for name in "AB"]
    assert [agent.ends_with(0).events("enter")[0]["steps"] for agent in again] == [steps] * 2


@pytest.mark.slow
def test_a_save_that_outlasts_the_grace_is_given_up_and_says_so(run):
    job = run(2, "--shutdown-timeout=2", text=STOPPING, env={"SAVING": "999"})
    job.wait_for('"enter"', times=2)
    job.signal(signal.SIGTERM)
    assert "did not stop and save within 2 s" in job.ends_with(143).err


@pytest.mark.slow
def test_a_death_during_a_preemption_is_recovered_from_so_that_the_save_happens(run, tmp_path):
    text = STOPPING.replace('time.sleep(float(os.environ["SAVING"]))', "rc.slot() and once('died') and die()")
    job = run(2, "--max-restarts=1", text=text)
    job.wait_for('"enter"', times=2)
    job.signal(signal.SIGTERM)
    (steps,) = {record["steps"] for record in job.ends_with(143).events("saved")}
    assert (tmp_path / "saved" / f"commit-{steps:09}").exists()


@pytest.mark.slow
def test_a_connection_that_a_firewall_has_reset_at_one_end_leaves_no_rank_waiting(fleet, script):
    command = [script("""
    rc.init()

    @rc.elastic
    def train(state):
        kit.record(event="enter")
        other, tensor = dist.new_group(), torch.ones(1)
        if rc.generation() == 1 and dist.get_rank() == 1:
            receiving = dist.irecv(tensor, 0)
            dist.barrier(other)
            receiving.wait()
        elif rc.generation() == 1:
            dist.barrier(other)
            kit.record(event="ready")
            kit.wait_for("go")
            try:
                sending = dist.isend(tensor, 1)
            finally:  # It raises if a delayed acknowledgement has met the firewall first.
                kit.record(event="sent")
            sending.wait()  # Gloo loses it, or else takes it for done.
        dist.barrier(other)

    train(rc.State())
    """)]  # fmt: skip
    fleet.configure("2", "--max-restarts=3", "--rdzv-conf=keep_alive_interval=30")
    a, b = (fleet.start(name, command=command) for name in "AB")
    a.wait_for("ready")
    fleet.hosts["B"].reject()
    fleet.tell("go")
    a.wait_for("sent")
    fleet.hosts["B"].admit()
    fleet.ends_with(0)
    assert len(a.events("enter")) == len(b.events("enter")) == 2
