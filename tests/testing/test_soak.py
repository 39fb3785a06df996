"""Groups in a row under load, and suites side by side. `--groups=10000` makes these long."""

import contextlib
import subprocess
import sys

import psutil
import pytest
import torch
import torch.distributed as dist

from reconvene.launching.daemon_pool import dismiss_idle
from tests.scripts import living
from tests.support import until

pytestmark = pytest.mark.slow

WARM_UP = 10


def leave_at_once():
    """As ranks that break their peers' set-up do."""
    return psutil.Process().parents()[3].pid


def reduce_in_two_groups():
    tensor, pair = torch.ones(1), dist.new_group([0, 2])
    dist.all_reduce(tensor)
    if dist.get_rank() % 2 == 0:
        dist.all_reduce(tensor, group=pair)
    return tensor.item()


@contextlib.contextmanager
def cpu_load():
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def footprint(agent):
    def only_ours():
        found = [agent, *agent.children(recursive=True)]
        lasting = living.such_that(found, lambda each: each.name() != "reconvene-ahead")
        return len(lasting) == 4 and lasting

    lasting = until(only_ours, "no more than the agent, the reaper, its shell and the fork server to be left")
    return [(each.pid, each.num_fds(), each.num_threads(), each.memory_info().rss / 1e6) for each in lasting]


def test_groups_in_a_row_under_load_neither_fail_nor_leak(distributed, request):
    dismiss_idle()
    with cpu_load():
        (agent,) = {psutil.Process(pid) for _ in range(WARM_UP) for pid in distributed(4).run(leave_at_once)}
        before, descriptors = footprint(agent), psutil.Process().num_fds()
        for _ in range(request.config.getoption("--groups") // 2):
            assert distributed(4).run(leave_at_once) == [agent.pid] * 4
            assert distributed(4).run(reduce_in_two_groups) == [8, 4, 8, 4]
        after = footprint(agent)
        assert psutil.Process().num_fds() <= descriptors
    print(before, after)
    assert request.node.user_properties == [], "a formation was tried again"
    for (pid, files, threads, megabytes), now in zip(before, after, strict=True):
        # The fork server has up to two more sockets while it makes a fork ready.
        assert now[0] == pid and now[1] <= files + 2 and now[2] == threads and now[3] < megabytes + 20


def test_suites_side_by_side_with_few_ephemeral_ports(suite, run_pytest, network, request):
    host = network.host("A")
    host.run("echo 40000 40127 > /proc/sys/net/ipv4/ip_local_port_range")
    suite(f"""
        @pytest.mark.distributed(4, timeout=300)
        @pytest.mark.parametrize("number", range({request.config.getoption("--groups") // 2}))
        def test_it(number, rank):
            import torch, torch.distributed
            tensor = torch.tensor(number + rank)
            torch.distributed.all_reduce(tensor)
            assert tensor == 4 * number + 6
        """)
    runs = [run_pytest("-q", on=host) for _ in range(3)]
    for run in runs:
        run.job.process.wait()  # Its tests have their deadlines.
        assert "formed again" not in run.ends_with(0).out
    assert host.run("ss --tcp --all --no-header") == ""
