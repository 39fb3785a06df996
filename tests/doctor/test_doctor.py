"""`reconvene doctor` on hosts that are well, and on ones with something wrong."""

import re
import sys

import pytest

from tests.support import SCRIPTS, need
from tests.support.jobs import COMMAND

DOCTOR = (*COMMAND, "doctor")
SQUATTER = """
import socket
listener = socket.create_server(("", 29400))
print(flush=True)
while True:
    caller = listener.accept()[0]
    caller.sendall(b"HTTP/1.1 400")
"""
# It stands in for NVML and for torch's view of the GPUs, which are named in GPUS. CUDA itself still fails.
MADE_UP_GPUS = """
import ctypes, os, sys, types
if "reconvene.doctor.worker" in sys.orig_argv:
    import torch
    Bag, real = types.SimpleNamespace, ctypes.CDLL
    found = [Bag(uuid=name) for name in os.environ["GPUS"].split()]
    torch.cuda.is_available = torch.distributed.is_nccl_available = lambda: True
    torch.cuda.device_count, torch.cuda.get_device_properties = found.__len__, found.__getitem__
    torch.cuda.nccl.version = lambda: (2, 30, 1)
    nvml = Bag(nvmlInit_v2=int, nvmlShutdown=int)
    nvml.nvmlSystemGetDriverVersion = lambda buffer, size: setattr(buffer, "value", b"580.65")
    ctypes.CDLL = lambda name, *rest, **more: nvml if "nvidia-ml" in str(name) else real(name, *rest, **more)
"""


def examine(fleet, names="ABC", *, status, script=(), **options_by_name):
    fleet.configure(len(names))
    for name in names:
        fleet.start(name, command=script, launcher=DOCTOR, **options_by_name.get(name, {}))
    fleet.ends_with(status)
    return [fleet.agents[name].out for name in names]


def drop(host, rule):
    need("nft")
    chain = "add table inet t; add chain inet t i {type filter hook input priority 0;}"
    host.run(f"nft '{chain}; add rule inet t i {rule} drop'")


@pytest.mark.slow
@pytest.mark.releases
def test_on_one_machine_it_takes_runs_flags_and_does_not_run_the_script(launch, write):
    script = write("train.py", "open('ran', 'w')")
    job = launch("--nproc-per-node=2", "--max-restarts=3", "--tee=3", script, "--lr=1", launcher=DOCTOR)
    assert re.search(
        r"ok +all-reduce +Gloo, 16 MiB over 2 workers in \d+ ms: [\d,.]+ MB/s", job.ends_with(0).out
    )
    assert "0 errors" in job.out and launch("ran", launcher=["test", "-e"]).wait() == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpus", "status", "why"), [("a", 1, "there is no GPU for rank 1"), ("a a", 0, "ranks 0-1 share GPUs")]
)
def test_nccl_is_not_tried_unless_each_rank_has_its_own_gpu(launch, write, gpus, status, why):
    write("made-up/sitecustomize.py", MADE_UP_GPUS)
    env = {"PYTHONPATH": "made-up", "GPUS": gpus, "COLUMNS": "200"}
    shown = launch("--nproc-per-node=2", launcher=DOCTOR, env=env).ends_with(status).out
    assert f"NCCL was not tried, as {why}" in shown and re.search("ok +all-reduce +Gloo", shown)
    assert re.search(r"ok +versions .* torch \S+, GPU driver 580.65, NCCL 2.30.1, ", shown)


def test_ranks_with_a_gpu_each_may_use_nccl_and_versions_that_differ_name_their_nodes():
    from reconvene.doctor import gpus, node

    assert gpus.why_not_nccl(["A 1", "A 2", "B 1"]) is None
    usual = gpus.gpu_versions() | {"GPU driver": "580.65"}
    odd = usual | {"GPU driver": gpus.ABSENT, "NCCL": "2.1.0"}
    nodes = [node.NodeReport(host, None, "", 0, odd if host == "B" else usual, 8, []) for host in "ABC"]
    assert [(each.grade, each.text) for each in node.compare(nodes)] == [
        ("warning", "GPU driver is absent on B, but 580.65 on A, C"),
        ("error", f"NCCL is 2.1.0 on B, but {usual['NCCL']} on A, C"),
    ]


@pytest.mark.slow
def test_healthy_nodes_pass_every_check_beside_their_running_job(fleet, launch):
    store = fleet.form("AB", "2:3")
    flags = ("--nnodes=3", "--rdzv-backend=c10d", f"--rdzv-endpoint={fleet.endpoint}")
    doctors = [
        launch(*flags, launcher=DOCTOR, on=fleet.hosts[name], env={"RECONVENE_TOKEN": "secret"})
        for name in "ABC"
    ]
    for doctor in doctors:
        passed = re.findall(r"^ok +(\S+)", doctor.ends_with(0).out, re.MULTILINE)
        assert {"names", "ports", "interfaces", "versions", "all-reduce"} <= set(passed), doctor.out
        assert "3 pairs of nodes, both ways" in doctor.out and "C eth0 10.77.0.3" in doctor.out
    assert fleet.settles_as("AB") == store
    fleet.finish()


@pytest.mark.slow
def test_a_broken_link_that_the_endpoint_has_no_part_in_is_named_on_every_node(fleet):
    drop(fleet.hosts["C"], f"ip saddr {fleet.hosts['B'].address} tcp flags syn / syn,ack")
    for shown in examine(fleet, status=1):
        assert re.findall(r"error +(.*)", shown)[0] == "links       B cannot reach C at 10.77.0.3: no answer"
        assert "fix: allow TCP on all ports from B to C" in shown and "1 error," in shown


@pytest.mark.slow
def test_a_node_behind_a_firewall_is_named_in_place_of_its_links(fleet):
    drop(fleet.hosts["C"], 'iifname != "lo" tcp flags syn / syn,ack')
    assert all(
        "no node can reach C at" in shown and "1 error," in shown for shown in examine(fleet, status=1)
    )


@pytest.mark.slow
def test_a_link_that_loses_large_packets_is_told_from_a_closed_one(fleet):
    drop(fleet.hosts["C"], f"ip saddr {fleet.hosts['B'].address} ip length > 1000")
    assert "fix: lower the MTU from B to C" in examine(fleet, status=1)[0]


@pytest.mark.slow
def test_a_slow_link_is_a_warning(fleet):
    need("tc")
    fleet.hosts["B"].run("tc qdisc add dev eth0 root tbf rate 2mbit burst 64kb latency 500ms")
    fleet.hosts["C"].run("ip link set eth0 mtu 1400")
    (shown, *_) = examine(fleet, status=1, script=["absent.py"])
    assert re.search(r"warning +links +slow: .*B to C at 0\.[0-3] MB/s", shown), shown
    assert "the MTU is 1400 on C, but 1500 on A, B" in shown
    assert "A cannot read absent.py" in shown


@pytest.mark.slow
def test_what_is_wrong_on_one_node_names_that_node(fleet, write):
    write("old/sitecustomize.py", "import platform\nplatform.python_version = lambda: '3.11.0'")
    (shown, *_) = examine(
        fleet,
        status=1,
        A={"prefix": ("prlimit", "--nofile=200")},
        B={"env": {"GLOO_SOCKET_IFNAME": "ib0"}},
        C={"env": {"PYTHONPATH": "old", "GLOO_SOCKET_IFNAME": "lo"}},
    )
    assert "A allows 200 open files" in shown and "B has no working interface 'ib0'" in shown
    assert "Python is 3.11.0 on C, but" in shown and "C would use lo" in shown
    assert "not tried" in shown


@pytest.mark.slow
@pytest.mark.parametrize(
    ("endpoint", "complaint"),
    [
        ("nowhere", "names +A cannot look up nowhere.*\n +fix: give an address"),
        ("10.77.0.99", "ports +A cannot reach 10.77.0.99:29400.*\n +fix: check that"),
        (
            "10.77.0.2",
            "ports +10.77.0.2:29400: another program owns the port.*\n +fix: give the endpoint another",
        ),
    ],
)
def test_an_endpoint_that_cannot_work_is_named_at_once(fleet, launch, endpoint, complaint):
    launch("-c", SQUATTER, launcher=[sys.executable], on=fleet.hosts["B"]).wait_for("\n")
    fleet.endpoint = endpoint
    fleet.configure("2")
    assert re.search(f"error +{complaint}", fleet.start("A", command=(), launcher=DOCTOR).ends_with(1).out)


def test_a_node_that_never_comes_is_missed(fleet):
    fleet.configure("2", "--rdzv-conf=join_timeout=1")
    job = fleet.start("A", command=(), launcher=DOCTOR).ends_with(1)
    assert "1 of 2 nodes here" in job.err and "did not form" in job.out


@pytest.mark.slow
def test_over_ssh_it_reports_once(cluster, launch):
    cluster.add("ab")
    job = launch("-H", "a:1,b:1", SCRIPTS / "member.py", launcher=DOCTOR, on=cluster.desk).ends_with(0)
    assert job.out.count("1 pair of nodes") == 1 and "over 2 workers" in job.out
