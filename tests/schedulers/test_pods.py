"""Agents with the names and variables of pods, on namespace hosts. Real pods are in tests/kubernetes."""

import itertools
import json
import signal
import socket
import sys
import urllib.request

import psutil
import pytest

from tests.scripts import living
from tests.support import DEADLINE, SCRIPTS, kubeflow, until

IN_A_POD = {"KUBERNETES_SERVICE_HOST": "10.79.0.1", "RECONVENE_TOKEN": "secret"}
AS_PID_1 = ("unshare", "--pid", "--fork", "--mount-proc", "--kill-child")
MEMBER = SCRIPTS / "member.py"


class Pods:
    def __init__(self, network, launch):
        self._network, self._launch, self._numbers = network, launch, itertools.count()
        self.hosts, self.agents = {}, {}

    def start(self, hostname, variables, *words):
        """At a new address each time."""
        host = self.hosts[hostname] = self._network.host(f"p{next(self._numbers)}")
        host.run(f"hostname {hostname}")
        self.agents[hostname] = self._launch(*(words or [MEMBER]), on=host, env={**IN_A_POD, **variables})
        return self.agents[hostname]

    def publish(self, hostname, name):
        for other, host in self.hosts.items():
            if other != hostname:
                host.forget(name)
                host.learn(name, self.hosts[hostname].address)

    def settle_at(self, size, hostnames):
        def latest():
            return [(self.agents[name].records() or [{}])[-1] for name in hostnames]

        until(
            lambda: all(each.get("size") == size for each in latest()),
            lambda: list(map(str, self.agents.values())),
        )
        return [each["rank"] for each in latest()]


@pytest.fixture
def pods(network, launch):
    return Pods(network, launch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("made", "name"),
    [
        (kubeflow.pytorch_job("j", 2, has_master=True), "j-master-0"),
        (kubeflow.pytorch_job("j", 3), "j-worker-0"),
        (kubeflow.pytorch_job("j", 3, elastic=3), "j-worker-0"),
        (kubeflow.train_job("j", 3), "j-node-0-0.j"),
    ],
    ids=["master", "workers only", "elastic", "TrainJob"],
)
def test_no_flags_are_needed_and_the_first_pods_name_may_resolve_late(pods, write, made, name):
    first, *others = made
    for agent in [pods.start(hostname, made[hostname]) for hostname in others]:
        agent.wait_for(f"endpoint {name}:\\d+: name not found")
    pods.start(first, made[first]).wait_for("1 of 3(:3)? nodes here")
    pods.publish(first, name)
    assert pods.settle_at(3, made) == [0, 1, 2]
    write("done", "")
    for agent in pods.agents.values():
        agent.ends_with(0)


@pytest.mark.slow
def test_the_first_pod_returns_at_a_new_address_while_its_name_flaps(pods, launch, write):
    made = kubeflow.pytorch_job("j", 3, elastic=2)
    first, *others = made
    for hostname in made:  # All three start together, as a latecomer would rank last.
        pods.start(hostname, made[hostname] | {"PET_RDZV_CONF": f"last_call_timeout={DEADLINE}"})
    pods.publish(first, first)
    pods.settle_at(3, made)
    pods.agents[first].signal(signal.SIGTERM)
    pods.agents[first].ends_with(143)
    # Its address goes to a pod of another job, which answers on the same port.
    former = pods.hosts[first]
    launch("serve", "--port=23456", launcher=(sys.executable, "-m", "reconvene"), on=former)
    pods.settle_at(2, others)
    until(lambda: "ESTAB" in former.run("ss -t"), "a call to the stranger")
    pods.start(first, made[first]).wait_for("1 of 2:3 nodes here")
    for hostname in others:
        pods.hosts[hostname].forget(first)
    pods.publish(first, first)
    assert pods.settle_at(3, made) == [2, 0, 1]
    write("done", "")
    for agent in pods.agents.values():
        agent.ends_with(0)


@pytest.mark.slow
def test_no_spare_or_departing_pod_exits_0_before_the_job_has_succeeded(pods, write, tmp_path):
    made = kubeflow.pytorch_job("j", 4, elastic=1)
    scaled_down = {"PET_NNODES": "1:2"}
    first, second, spare, leaver = made
    for hostname in (first, second):
        pods.start(hostname, made[hostname] | scaled_down)
    pods.publish(first, first)
    pods.settle_at(2, [first, second])
    for hostname in (spare, leaver):
        agent = pods.start(hostname, made[hostname] | scaled_down)
        pods.publish(first, first)
        agent.wait_for("this node is a spare")
    pods.agents[leaver].signal(signal.SIGTERM)
    pods.agents[leaver].ends_with(143)
    assert pods.agents[spare].running
    # The worker reads the file as soon as it exists.
    (tmp_path / write("draft", "9")).rename(tmp_path / f"fail.{second}")
    for hostname in (first, second, spare):
        pods.agents[hostname].ends_with(9)


def test_the_health_check_answers_while_peers_are_awaited_and_whatever_other_callers_do(launch, reserve_port):
    port, endpoint = reserve_port(), f"--master-port={reserve_port()}"
    job = launch("--nnodes=2", endpoint, MEMBER, env={"TORCHELASTIC_HEALTH_CHECK_PORT": str(port)})
    job.wait_for("1 of 2 nodes here")
    idlers = [socket.create_connection(("127.0.0.1", port)) for _ in range(100)]
    idlers[-1].sendall(b"x" * 20_000)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/healthz") as answer:
        assert json.load(answer) == {"generation": 0, "restarts": 0, "workers": 0}
    assert "health checks on port" in launch(f"--health-port={port}", MEMBER).ends_with(2).err
    job.signal(signal.SIGTERM)
    assert "Traceback" not in job.ends_with(143).err
    for idler in idlers:
        idler.close()


def first_process(job):
    return until(psutil.Process(job.pid).children, "the container's first process")[0]


def test_as_pid_1_it_reaps_orphans_and_obeys_sigterm(network, launch):
    job = launch(MEMBER, on=(host := network.host("A")), prefix=AS_PID_1)
    job.wait_for("RANK")
    init = first_process(job)
    # As `kubectl exec` leaves them.
    host.run(f"nsenter --target={init.pid} --pid sh -c 'sleep 999 >/dev/null &'")
    (orphan,) = until(lambda: living.named(init.children(), "sleep"), "the orphan")
    orphan.kill()
    until(lambda: not psutil.pid_exists(orphan.pid), "the orphan to be reaped")
    init.terminate()
    assert "stopped by SIGTERM" in job.ends_with(143).err


def test_as_pid_1_it_obeys_sigterm_before_the_agent_has_started(network, launch, write, tmp_path):
    write("torch/__init__.py", "import time; open('counting', 'w'); time.sleep(999)")
    env = {"PYTHONPATH": str(tmp_path)}
    job = launch("--nproc-per-node=gpu", MEMBER, on=network.host("A"), prefix=AS_PID_1, env=env)
    until((tmp_path / "counting").exists, "devices to be counted")
    first_process(job).terminate()
    job.ends_with(143)


def test_as_pid_1_it_tells_of_the_agents_death(network, launch, tmp_path):
    env = {"RECONVENE_TERMINATION_LOG": "message"}
    job = launch(MEMBER, on=network.host("A"), prefix=AS_PID_1, env=env)
    job.wait_for("RANK")
    first_process(job).children()[0].kill()
    job.ends_with(137)
    assert (tmp_path / "message").read_text() == "the launcher was ended by signal 9 (Killed)"


def test_a_long_termination_message_keeps_its_cause_and_its_last_line(launch, write, tmp_path):
    script = write("job.py", "raise ValueError(('é' * 900 + chr(10)) * 9 + 'é the end')")
    launch("--run-path", script, env={"RECONVENE_TERMINATION_LOG": "message"}).ends_with(1)
    data = (tmp_path / "message").read_bytes()
    assert 4000 < len(data) <= 4096
    assert data.decode().startswith("job.py FAILED: rank 0") and "é the end" in data.decode()


def test_a_success_leaves_no_termination_message(launch, write, tmp_path):
    launch(write("job.py", ""), env={"RECONVENE_TERMINATION_LOG": "message"}).ends_with(0)
    assert not (tmp_path / "message").exists()
