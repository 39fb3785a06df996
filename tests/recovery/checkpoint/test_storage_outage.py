"""Workers that all start again, as those of a sharded model do, while the checkpoints' storage is away."""

import json

import pytest

from tests.support import until
from tests.support.checkpoints import commits

pytestmark = pytest.mark.slow

# The group is not `rc.init`'s own, so any change of the workers restarts them all.
SCRIPT = """
    import failing_storage
    from reconvene.recovery.checkpoint import checkpoints
    checkpoints.PATIENCE = 0.1
    failing_storage.install()
    dist.init_process_group("gloo")
    rc.init()
    state = rc.State(steps=0)
    state.checkpoint_to("saved", every_commits=2, timeout=8)

    @rc.elastic
    def train(state):
        kit.record(event="enter", steps=state.steps, size=dist.get_world_size())
        while not total(int(os.path.exists("done"))):
            if os.path.exists("kill") and once("killed"):
                die()
            state.steps += 1
            state.commit()
            time.sleep(0.05)

    train(state)
    kit.record(event="end", steps=state.steps)
"""


def outage(manner):
    return json.dumps({"number": 0, "manner": manner, "share": 1})


@pytest.mark.parametrize("manner", ["error", "full", "stall"])
def test_a_restart_from_memory_does_not_wait_for_it(run, write, saved, tmp_path, manner):
    job = run(2, "--max-restarts=1", text=SCRIPT)
    until(lambda: commits(saved), job.__str__)
    (tmp_path / write("draft", outage(manner))).rename(tmp_path / "storage-fault")
    job.wait_for("storage fault")
    (tmp_path / "kill").touch()
    job.wait_for('"enter"', times=4)
    (tmp_path / "storage-fault").unlink()
    (tmp_path / "done").touch()
    assert job.ends_with(0).events("enter")[-1]["steps"] >= 2
    assert "in memory" in job.err and max(commits(saved)) == job.events("end")[0]["steps"]


def test_a_new_node_joins_without_it(fleet, script, saved, tmp_path):
    command = [script(SCRIPT)]
    fleet.configure("1:2", "--rdzv-conf=last_call_timeout=0")
    first = fleet.start("A", command=command)
    until(lambda: commits(saved), fleet.__repr__)
    fleet.tell("storage-fault", outage("error"))
    fleet.start("B", command=command).wait_for('"enter"')
    (tmp_path / "storage-fault").unlink()
    fleet.finish()
    assert [(each["size"], each["steps"] > 0) for each in first.events("enter")] == [(1, False), (2, True)]
    assert max(commits(saved)) == first.events("end")[0]["steps"]
