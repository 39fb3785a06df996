"""Every kind of parallel model comes back from memory, with no checkpoint folder. `--blows N` kills more."""

import contextlib
import random
import signal
import time

import psutil
import pytest

from tests.support import ROOT, SCRIPTS, until
from tests.support.fleet import WAIT_FOR_ALL

PARALLEL = SCRIPTS / "parallel.py"
ENDLESS = ["--max-restarts=100000", "--max-backoff=0"]
LOGGED = {"LOGLEVEL": "DEBUG"}  # Only the debug log says when a commit has been mirrored.
MIRRORED = r"commit [1-9]\d* is stable"
pytestmark = pytest.mark.slow


def assert_undisturbed(*jobs):
    ends = [record for job in jobs for record in job.events("end")]
    assert ends and all(record["distance"] < 1e-9 for record in ends), ends


def lost_steps(*jobs, event="step"):
    """By how many steps each later generation began before the furthest such event of those before it."""
    steps = [record for job in jobs for record in job.events(event)]
    entries = {each["generation"]: each["steps"] for job in jobs for each in job.events("enter")}
    return [
        max((each["steps"] for each in steps if each["generation"] < generation), default=0) - began
        for generation, began in sorted(entries.items())
    ][1:]


def trains(job, size, after=0):
    """Waits until a generation later than `after` has made some steps at this size, and returns it."""

    def generation():
        assert job.running, job
        for entry in job.events("enter")[-1:]:
            steps = [
                each["steps"] for each in job.events("step") if each["generation"] == entry["generation"]
            ]
            if (
                entry["size"] == size
                and entry["generation"] > after
                and max(steps, default=0) > entry["steps"] + 2
            ):
                return entry["generation"]
        return None

    return until(generation, lambda: f"training on {size}\n{job}")


@pytest.mark.parametrize(
    ("kind", "workers"),
    [("ddp", 3), ("fsdp2", 3), ("hsdp", 4), ("tp", 2), ("fsdp1", 2), ("zero", 3), ("zero_inner", 2)],
)
def test_random_kills_cost_at_most_a_step_each_and_leave_the_weights_undisturbed(
    launch, request, tmp_path, kind, workers
):
    dice, generation = random.Random(kind), 0
    flags = ["--virtual-local-rank"] if kind == "ddp" else []  # LOCAL_RANK then is the same in all.
    job = launch(f"--nproc-per-node={workers}", *flags, *ENDLESS, PARALLEL, env={"KIND": kind})
    for blow in range(request.config.getoption("--blows") or 4):
        generation = trains(job, workers, generation)
        pids = sorted({each["pid"] for each in job.events("step") if each["generation"] == generation})
        time.sleep(dice.random() / 20)
        for pid in pids if blow == 1 else [dice.choice(pids)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(pid).kill()
    trains(job, workers, generation)
    (tmp_path / "done").touch()
    assert len(job.ends_with(0).events("end")) == workers
    # This event comes before the commit. All ranks may be killed before one has recorded the step after it.
    assert set(lost_steps(job, event="commit")) <= {0, 1} and "going back" not in job.err, job
    assert "in memory; " in job.err
    assert_undisturbed(job)


def test_tensor_parallelism_without_a_mesh_for_the_loader_ends_the_job_at_once(launch):
    job = launch("--nproc-per-node=2", *ENDLESS, PARALLEL, env={"KIND": "tp", "NO_MESH": "1"}).ends_with(1)
    assert "with mesh=" in job.err and len(job.events("start")) == 2


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "fsdp1", "zero"])
def test_nodes_that_are_lost_leave_and_join_change_nothing(fleet, kind):
    def start(name):
        env = {"KIND": kind, "RESIZES": "1", "PAUSE": "0.05", **LOGGED}
        jobs.append(fleet.start(name, command=[PARALLEL], env=env))

    jobs = []
    fleet.configure("1:3", *ENDLESS, WAIT_FOR_ALL)
    for name in "ABC":
        start(name)
    first = fleet.agents["A"]
    trains(first, 3)
    first.wait_for(MIRRORED)
    fleet.kill("B")
    trains(first, 2)
    fleet.agents["C"].signal(signal.SIGTERM)
    fleet.agents.pop("C").ends_with(143)
    trains(first, 1)
    start("B")
    trains(first, 2)
    fleet.finish()
    assert max(lost_steps(*jobs)[-2:]) <= 0, "a goodbye or a join cost a step"
    assert 0 not in [each["steps"] for each in first.events("enter") if each["size"] == 2][-2:]
    assert kind == "ddp" or "with the mirror of rank 1" in first.err
    assert_undisturbed(*jobs)


def test_a_node_that_is_replaced_gets_its_random_states_and_buffers_from_their_mirror(fleet):
    fleet.configure("2", *ENDLESS, "--nproc-per-node=2")
    env = {"KIND": "ddp", "PAUSE": "0.05", **LOGGED}
    jobs = [fleet.start(name, command=[PARALLEL], env=env) for name in "AB"]
    generation = trains(jobs[0], 4)
    jobs[0].wait_for(MIRRORED)
    jobs.append(fleet.start("C", command=[PARALLEL], env=env))
    fleet.kill("B")
    trains(jobs[0], 4, generation)
    fleet.finish()
    assert len(jobs[0].events("start")) == 2
    assert_undisturbed(*jobs)


def test_a_node_that_is_lost_together_with_its_mirror_costs_the_steps_since_the_checkpoint(fleet):
    fleet.configure("1:3", *ENDLESS, WAIT_FOR_ALL)
    env = {"KIND": "fsdp2", "RESIZES": "1", "PAUSE": "0.05", "CHECKPOINTS": "10"}
    first, *others = (fleet.start(name, command=[PARALLEL], env=env) for name in "ABC")
    trains(first, 3)
    saved = until(lambda: max(fleet._folder.glob("saved/commit-*"), default=None), fleet.__repr__)
    until(
        lambda: (steps := first.events("step")[-1]["steps"]) > 10 and steps % 10 in (2, 3, 4), fleet.__repr__
    )
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        for job in others:
            job.signal(signum)
    for name in "BC":
        fleet.agents.pop(name).wait()
    trains(first, 1)
    fleet.finish()
    assert "the state of rank 1 is lost together with its mirror, so the job resumes from its" in first.err, (
        first
    )
    resumed = first.events("enter")[-1]["steps"]
    assert resumed % 10 == 0 and resumed >= int(saved.name[7:16])
    assert_undisturbed(first)


def test_world_sizes_keep_the_mirror_of_a_node_that_shared_its_host(fleet):
    fleet.configure("2:4", "--world-sizes=2,4", "--rdzv-conf=last_call_timeout=30", *ENDLESS)
    env = {"KIND": "fsdp2", "RESIZES": "1", "PAUSE": "0.05", **LOGGED}
    jobs = [fleet.start(name, command=[PARALLEL], env=env) for name in "AABB"]
    for job in jobs:
        trains(job, 4)
        job.wait_for(MIRRORED)
    by_rank = sorted(jobs, key=lambda job: job.events("enter")[0]["RANK"])
    by_rank[1].process.kill()  # Rank 3 mirrors it, as that is on the other host.
    entries = until(
        lambda: [each for job in jobs for each in job.events("enter") if each["size"] == 2], jobs.__repr__
    )
    assert entries[0]["steps"] > 0, jobs
    trains(by_rank[3], 2)
    fleet.tell("done")
    assert_undisturbed(by_rank[3].ends_with(0))


@pytest.mark.parametrize("layer", ['"same"', 'f"stage{rank}"'], ids=["replicas that drift", "stages"])
def test_shards_that_make_no_whole_keep_a_new_node_a_spare_and_make_a_drain_final(fleet, script, layer):
    path = script(f"""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        rc.init()
        rank, size = dist.get_rank(), dist.get_world_size()
        torch.manual_seed(0)
        model = torch.nn.ModuleDict({{{layer}: torch.nn.Linear(2, 2)}})
        fully_shard(*model.values(), mesh=init_device_mesh("cpu", (size, 1), mesh_dim_names=("a", "b"))["b"])

        @rc.elastic
        def train(state):
            kit.record(event="enter", generation=rc.generation(), size=size, steps=state.commits)
            while total(1):
                next(model.parameters()).to_local().detach().add_(rank)
                state.commit()
                kit.record(event="step", generation=rc.generation(), steps=state.commits)
                time.sleep(0.05)

        train(rc.State(model=model))
        """)
    fleet.configure("2:3", *ENDLESS, "--rdzv-conf=last_call_timeout=0")
    first, second = (fleet.start(name, command=[path]) for name in "AB")
    generation = trains(first, 2)
    spare = fleet.start("C", command=[path])
    spare.wait_for("this node is a spare; the job needs exactly 2 workers, as state.model differs by rank")
    generation = trains(first, 2, generation)
    assert generation == 2 and not spare.events("enter") and max(lost_steps(first, second)) <= 0, fleet
    spare.signal(signal.SIGTERM)
    spare.wait()
    second.signal(signal.SIGTERM)
    fleet.ends_with(143)


def test_a_stream_is_used_once_by_a_sharded_job_that_loses_a_nodes_power_and_grows_again(fleet, script):
    path = script("""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        LENGTHS = [37, 0, 160, 5, 90, 71, 12]

        def read(shard):
            yield from range(sum(LENGTHS[:shard]), sum(LENGTHS[: shard + 1]))

        rc.init()
        model = torch.nn.Embedding(sum(LENGTHS), 1, dtype=torch.float64)
        torch.nn.init.zeros_(model.weight)
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        loader = rc.ElasticLoader(rc.Shards(range(len(LENGTHS)), read), 5, num_workers=1)

        @rc.elastic
        def train(state):
            kit.record(event="enter", generation=rc.generation(), size=total(1), steps=state.commits)
            while not (total(int(os.path.exists("done"))) and loader.epoch):
                for samples in loader:
                    optimizer.zero_grad()
                    (-5 * loader.weight * model(samples).mean()).backward()  # It adds 1 to each sample's row.
                    optimizer.step()
                    state.commit()
                    kit.record(event="step", generation=rc.generation(), steps=state.commits)
                    time.sleep(0.1 * (not os.path.exists("done")))

        train(rc.State(model=model, optimizer=optimizer, loader=loader))
        uses = model.weight.full_tensor()
        kit.record(event="end", epochs=loader.epoch, least=uses.min().item(), most=uses.max().item())
        """)
    fleet.configure("2:3", *ENDLESS, f"{WAIT_FOR_ALL},keep_alive_interval=1,keep_alive_max_attempt=2")
    jobs = [fleet.start(name, command=[path], env=LOGGED) for name in "ABC"]
    generation = trains(jobs[2], 3)
    jobs[2].wait_for(MIRRORED)
    fleet.cut("A")
    fleet.kill("A")
    generation = trains(jobs[2], 2, generation)
    fleet.heal("A")
    jobs.append(fleet.start("A", command=[path]))
    trains(jobs[2], 3, generation)
    fleet.finish()
    end = jobs[2].events("end")[0]
    assert [end["least"], end["most"]] == pytest.approx([end["epochs"]] * 2)
    assert "in memory, with the mirror of rank 0" in jobs[1].err
    assert all(each["steps"] for each in jobs[2].events("enter") if each["generation"] >= generation)


def test_the_example_streams_text_through_a_kill_as_without_it(launch):
    def losses(*words):
        job = launch(
            "--nproc-per-node=2", *ENDLESS, ROOT / "examples/streaming_fsdp2.py", "--steps=20", *words
        )
        return job.ends_with(0).out.splitlines()

    first, start, *_, last = undisturbed = losses()
    resumed = [f"starting at step {step} on 2 workers" for step in (9, 10)]
    assert losses("--kill-at=10") in [[first, start, line, last] for line in resumed], undisturbed
    assert float(last.split()[-1]) < float(start.split()[-1]) - 1
