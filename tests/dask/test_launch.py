"""`reconvene.dask.launch` on clusters that are not ours."""

import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

import reconvene as rc
import reconvene.dask
from tests.support import total, until

ON_A_LOCAL_CLUSTER = """
    import os, sys, time, distributed, kit, torch, reconvene as rc, reconvene.dask

    def load():
        loader = torch.utils.data.DataLoader(range(6), num_workers=1)
        torch.distributed.all_reduce(total := sum(loader))
        return torch.distributed.get_rank(), os.environ["LOCAL_WORLD_SIZE"], total

    if __name__ == "__main__":
        options = {"n_workers": 2, "processes": sys.argv[1] == "nannies", "dashboard_address": "127.0.0.1:0"}
        options["protocol"] = "tcp"
        with distributed.LocalCluster(**options, host="127.0.0.1") as cluster, cluster.get_client() as client:
            print(reconvene.dask.launch(client, load, nproc=3))
"""

ON_THREE_HOSTS = """
    import os, socket, sys, time, distributed, kit, torch, reconvene as rc, reconvene.dask

    def main():
        state = rc.State(steps=0)

        @rc.elastic
        def train(state):
            kit.record(size=torch.distributed.get_world_size(), steps=state.steps, host=socket.gethostname())
            while True:
                torch.distributed.all_reduce(done := torch.tensor(int(os.path.exists("done"))))
                state.steps += 1
                state.commit()
                if state.steps > 1:  # A recovery may go back one commit, to the last that all ranks hold.
                    kit.touch(f"stepped.{socket.gethostname()}")
                if done:
                    return socket.gethostname()
                time.sleep(0.02)

        return train(state)

    with distributed.Client(sys.argv[1]) as client:
        client.wait_for_workers(3)
        print(reconvene.dask.launch(client, main, nproc=3))
"""


@pytest.fixture(scope="module")
def client():
    with reconvene.dask.cluster(2) as made:
        yield made


@pytest.mark.parametrize("kind", ["nannies", "threads"])
@pytest.mark.slow
def test_ranks_are_ordinary_processes_spread_over_the_workers(network, launch, write, kind):
    job = launch(write("job.py", ON_A_LOCAL_CLUSTER), kind, launcher=[sys.executable], on=network.host("A"))
    assert (
        job.ends_with(0).out == "[(0, '2', tensor([45])), (1, '2', tensor([45])), (2, '1', tensor([45]))]\n"
    )


@pytest.mark.parametrize("loss", ["killed", "cut"])
@pytest.mark.slow
def test_an_elastic_function_recovers_from_a_lost_worker(network, launch, write, tmp_path, loss):
    hosts = dict(zip("SABC", network.hosts("SABC"), strict=True))
    address, dask = f"tcp://{hosts['S'].address}:8786", (sys.executable, "-m", "dask")
    env = {"DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL": "20s"}
    launch("scheduler", f"--host={address}", "--no-dashboard", launcher=dask, on=hosts["S"], env=env)
    workers = {
        name: launch("worker", address, "--no-nanny", "--no-dashboard", launcher=dask, on=hosts[name])
        for name in "ABC"
    }
    job = launch(write("job.py", ON_THREE_HOSTS), address, launcher=[sys.executable], on=hosts["S"])
    until(lambda: len(list(tmp_path.glob("stepped.*"))) == 3 == len(job.records()), job.__str__)
    if loss == "killed":
        workers["A"].process.kill()
    else:
        network.cut(hosts["A"])
    job.wait_for('"size": 2', 2)
    write("done", "")
    assert job.ends_with(0).out.endswith("['B', 'C']\n")
    first, again = job.records()[:3], job.records()[3:]
    survivors = [each["RANK"] for each in again if each["pid"] in {each["pid"] for each in first}]
    assert survivors == ["1"], "only the one that has become rank 0 is new"
    assert again[0]["steps"] == again[1]["steps"] > 0


def hold(folder):
    Path(folder, f"{os.environ['TORCHELASTIC_RESTART_COUNT']}.{os.environ['RANK']}").write_text(
        str(os.getpid())
    )
    total()
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        if os.environ["RANK"] == "1":
            # The rank, its fork server, the reaper, its shell, the agent, and then the Dask worker.
            psutil.Process().parents()[4].kill()
        time.sleep(999)
    return total()


@pytest.mark.slow
def test_a_plain_function_fails_with_its_worker_or_starts_again_on_all_the_rest(dask_cluster, tmp_path):
    client = dask_cluster(2)
    with pytest.raises(rc.GroupError, match="no restart is left"):
        reconvene.dask.launch(client, hold, tmp_path, nproc=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0.0", "0.1"]
    client.wait_for_workers(2)
    assert reconvene.dask.launch(client, hold, tmp_path, nproc=2, max_restarts=1) == [1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0.0", "0.1", "1.0"]


@pytest.mark.slow
def test_the_loss_of_the_top_ranks_worker_just_after_success_is_an_error_and_no_short_list(dask_cluster):
    def die_with_the_results():
        node = reconvene.dask.worker_agent._DaskNode
        take = node.take_progress
        node.take_progress = lambda self: os._exit(1) if (progress := take(self)).results else progress

    client = dask_cluster(2)
    client.run(die_with_the_results, workers=[max(client.nthreads())])
    with pytest.raises(rc.GroupError, match="the result of rank 1 never came"):
        reconvene.dask.launch(client, total, nproc=2)


@pytest.mark.slow
def test_results_output_and_variables_pass_and_classes_stay_the_callers(client, capfd):
    class Answer:
        def __init__(self, value):
            self.value = value

    def answer(base):
        print(f"hello from {os.environ['RANK']}")
        return Answer(base + total() + int(os.environ["EXTRA"]))

    for workers in (None, list(client.nthreads())[1:]):
        results = reconvene.dask.launch(client, answer, 10, nproc=2, env={"EXTRA": "100"}, workers=workers)
        assert [(type(each), each.value) for each in results] == [(Answer, 112)] * 2
        assert sorted(capfd.readouterr().out.splitlines()) == ["hello from 0", "hello from 1"]


@pytest.mark.slow
def test_a_ranks_own_error_is_raised(client):
    def fail():
        if os.environ["RANK"] == "1":
            raise KeyError("the cause")
        total()

    with pytest.raises(KeyError, match="the cause") as caught:
        reconvene.dask.launch(client, fail, nproc=2)
    assert caught.value.__cause__.rank == 1 and "in fail" in str(caught.value.__cause__)


def test_a_killed_rank_is_named(client):
    def die():
        os.kill(os.getpid(), signal.SIGKILL) if os.environ["RANK"] == "1" else total()

    with pytest.raises(rc.GroupError, match=r"rank 1 .* was killed by SIGKILL"):
        reconvene.dask.launch(client, die, nproc=2)


@pytest.mark.slow
def test_a_timeout_leaves_no_rank(client, tmp_path):
    def stall():
        (tmp_path / str(os.getpid())).touch()
        time.sleep(999)

    timeout, ranks = 1, []
    while len(ranks) < 2:  # The time counts from the call, so at first it runs out while they start.
        with pytest.raises(rc.GroupTimeout, match=f"after {timeout} s"):
            reconvene.dask.launch(client, stall, nproc=2, timeout=timeout)
        timeout, ranks = 2 * timeout, [int(path.name) for path in tmp_path.iterdir()]
        assert not any(map(psutil.pid_exists, ranks))


@pytest.mark.parametrize(
    ("arguments", "options", "complaint"),
    [
        ((print,), {"nproc": 0}, "1 or more"),
        ((3,), {"nproc": 1}, "the function to run"),
        ((print,), {"nproc": 1, "workers": ["tcp://nowhere"]}, "no worker at 'tcp://nowhere'"),
        ((print, (n for n in ())), {"nproc": 1}, "argument 1 of print cannot reach the ranks"),
    ],
)
def test_bad_input_is_refused_by_name(client, arguments, options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        reconvene.dask.launch(client, *arguments, **options)


def test_a_closed_client_is_named(dask_cluster):
    (client := dask_cluster(1)).close()
    with pytest.raises(rc.GroupError, match="client is closed"):
        reconvene.dask.launch(client, total, nproc=1)
