"""Nodes that come late, on hosts in network namespaces."""

import signal
import sys

import pytest

from tests.scripts import living
from tests.support import ROOT, SCRIPTS, until


@pytest.mark.slow
def test_a_job_grows_and_survivors_keep_their_ranks(fleet):
    fleet.endpoint = fleet.hosts["C"].address
    fleet.form("C", "1:3", "--rdzv-conf=last_call_timeout=0", busy=True)
    for order in ("CB", "CBA"):
        fleet.start(order[-1])
        fleet.settles_as(order)
    fleet.finish()
    assert fleet.starts("C") == [1, 2, 3]


@pytest.mark.slow
def test_a_joiner_keeps_no_one_waiting_while_it_loads(fleet, write):
    write("site/slow_library.py", "import kit\nkit.touch('loading')\nkit.wait_for('loaded')")
    fleet.form("A", "1:3", "--rdzv-conf=last_call_timeout=0")
    fleet.start("B", "--preload=slow_library", env={"PYTHONPATH": f"{SCRIPTS}:site"})
    until(lambda: fleet.has("loading"), "the import")
    fleet.start("C")
    fleet.settles_as("AC")
    fleet.tell("loaded")
    fleet.settles_as("ACB")
    fleet.finish()


@pytest.mark.slow
def test_spares_wait_loaded_fill_a_gap_in_place_and_end_with_the_job(fleet):
    fleet.form("AB", "2", busy=True)
    for name in "CD":
        spare = fleet.start(name)
        spare.wait_for("this node is a spare")
        assert living.such_that(spare.processes(), lambda process: "libtorch" in str(process.memory_maps()))
    fleet.kill("A")
    until(lambda: fleet.starts("C") or fleet.starts("D"), fleet.__repr__)
    heir, spare = "CD" if fleet.starts("C") else "DC"
    fleet.settles_as(heir + "B")
    assert fleet.agents[spare].running
    fleet.tell("fail.B", 9)
    fleet.ends_with(9)
    assert fleet.starts(spare) == [] and "FAILED: rank 1" in fleet.agents[spare].err


@pytest.mark.slow
def test_a_spare_outwaits_the_join_timeout_and_its_going_disturbs_no_one(fleet):
    fleet.form("AB", "2")
    patient = fleet.start("C", "--rdzv-conf=join_timeout=5")
    patient.wait_for("this node is a spare")
    fleet.start("D").wait_for("this node is a spare")
    fleet.agents["D"].signal(signal.SIGTERM)
    fleet.agents.pop("D").ends_with(143)
    fleet.start("D", "--rdzv-id=another", "--rdzv-conf=join_timeout=6").ends_with(200)
    del fleet.agents["D"]
    fleet.finish()
    assert [fleet.starts(name) for name in "ABC"] == [[2], [2], []]


@pytest.mark.slow
def test_a_node_that_arrives_after_the_end_claims_no_success(fleet):
    fleet.form("AB", "2:3", "--rdzv-conf=last_call_timeout=0")
    fleet.finish()
    for name, waited_for in (("C", "the endpoint .* connection refused"), ("A", "more nodes: 1 of 2:3")):
        latecomer = fleet.start(name, "--rdzv-conf=join_timeout=3").ends_with(200)
        assert latecomer.wait_for(f"gave up after 3 s waiting for {waited_for}") and not latecomer.out


@pytest.mark.slow
def test_another_script_with_the_default_id_is_never_a_spare(fleet, write):
    fleet.form("AB", "1:2")
    stranger = fleet.start("C", command=[write("other.py", "print('ran')")]).ends_with(2)
    assert "give each job its own --rdzv-id" in stranger.err and not stranger.out
    del fleet.agents["C"]
    fleet.kill("A")
    fleet.settles_as("B")
    reborn = fleet.start("A", command=["other.py"]).ends_with(2)
    assert "give each job its own --rdzv-id" in reborn.err and not reborn.out
    del fleet.agents["A"]
    fleet.finish()
    assert fleet.starts("B") == [2, 1]


@pytest.mark.slow
def test_the_example_resumes_from_its_checkpoint_as_the_job_shrinks_and_grows(fleet):
    example = [ROOT / "examples" / "train_lm.py", "--steps=1000000", "--checkpoint=state.pt"]
    example += ["--batch=1", "--context=8"]
    env = {"OMP_NUM_THREADS": "1"}  # The hosts share one machine's cores.
    fleet.configure("1:2")
    fleet.start("A", command=example, env=env)
    fleet.start("B", command=example, env=env)
    fleet.agents["A"].wait_for("workers 2", times=3)
    fleet.kill("A")
    survivor = fleet.agents["B"]
    assert int(survivor.wait_for(r"step +(\d+) .* workers 1")[0]) > 20
    fleet.start("A", command=example, env=env)
    survivor.wait_for("workers 2")


@pytest.mark.parametrize("nnodes", ["2:3", "2"])
@pytest.mark.slow
def test_a_node_left_over_from_an_earlier_job_neither_joins_nor_blocks_the_next(fleet, launch, write, nnodes):
    launch(launcher=[sys.executable, "-m", "reconvene", "serve"], on=fleet.hosts["D"]).wait_for("serving")
    fleet.endpoint = fleet.hosts["D"].address
    fleet.form("ABC", "2:3")
    fleet.cut("C")
    fleet.settles_as("AB")
    leftover = fleet.agents.pop("C")
    fleet.finish()
    fleet.heal("C")
    leftover.wait_for("the job that this node was cut off from, or a new node to start it again with\n")
    fleet.configure(nnodes)
    for name in "AB":
        fleet.start(name, command=[write("next.py", "import os\nprint(os.environ['WORLD_SIZE'])")])
    fleet.ends_with(0)
    assert fleet.agents["A"].out == "2\n" and "has come with another" in leftover.ends_with(201).err
