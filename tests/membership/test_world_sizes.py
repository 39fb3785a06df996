"""--world-sizes."""

import pytest

from reconvene.cli.main import main
from tests.support import SCRIPTS, until

SIZES = "--world-sizes=2,4"


@pytest.mark.slow
def test_a_job_takes_nodes_in_and_leaves_them_out_only_in_allowed_steps(fleet):
    store = fleet.form("AB", "1:4", SIZES, "--rdzv-conf=last_call_timeout=0")
    fleet.start("C").wait_for("this node is a spare")
    assert fleet.settles_as("AB") == store
    fleet.start("D")
    fleet.settles_as("ABCD")
    fleet.kill("B")
    fleet.settles_as("AC")
    fleet.kill("A")
    fleet.settles_as("DC")
    fleet.finish()
    assert {size for name in "CD" for size in fleet.starts(name)} == {2, 4}


@pytest.mark.slow
def test_a_job_that_recovers_keeps_to_them_too(fleet):
    fleet.configure("2:4", SIZES)
    jobs = [fleet.start(name, command=[SCRIPTS / "regression.py"], env={"PAUSE": "0.02"}) for name in "ABCD"]

    def sizes(name="A"):
        return [each["size"] for each in fleet.agents[name].events("enter")]

    def all_four_train():
        return all(sizes(name)[-1:] == [4] for name in "ABCD")

    until(all_four_train, fleet.__repr__)
    fleet.kill("B")
    until(lambda: sizes()[-1] == 2, fleet.__repr__)
    fleet.start("B", command=[SCRIPTS / "regression.py"], env={"PAUSE": "0.02"})
    until(all_four_train, fleet.__repr__)
    fleet.finish()
    assert set(sizes()) == {2, 4} and len(jobs[0].events("start")) == 1


@pytest.mark.slow
def test_a_node_with_another_number_of_workers_is_refused(fleet):
    fleet.form("AB", "2:4", SIZES, "--rdzv-conf=last_call_timeout=0")
    assert (
        "differ in --world-sizes or in --nproc-per-node"
        in fleet.start("C", "--nproc-per-node=2").ends_with(2).err
    )


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--world-sizes=2,x", "expected numbers of workers"),
        ("--world-sizes=4 --nproc-per-node=3", "has none that --nnodes=1 can make with 3"),
        ("--world-sizes=1 --min-workers=1", "cannot go with --min-workers"),
    ],
)
def test_sizes_that_cannot_be_kept_are_refused(flags, complaint, capfd):
    assert main(["run", *flags.split(), "--no-python", "true"]) == 2
    assert complaint in capfd.readouterr().err
