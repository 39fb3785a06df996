"""Finding each other with no configuration, on hosts in network namespaces."""

import re

import pytest

from tests.support import ROOT


def assert_one_group(jobs, interfaces, master, *, for_nccl=False):
    records = [job.ends_with(0).records()[0] for job in jobs]
    assert {record["total"] for record in records} == {sum(range(len(jobs) + 1))}
    assert [record["GLOO_SOCKET_IFNAME"] for record in records] == interfaces
    of_nccl = [f"={name}" if for_nccl else None for name in interfaces]
    assert [record.get("NCCL_SOCKET_IFNAME") for record in records] == of_nccl
    assert {record["MASTER_ADDR"] for record in records} == {master}


def test_nccl_is_given_an_interface_only_on_a_node_that_asks_for_one(network, static, write):
    write("nccl.conf", "NCCL_SOCKET_IFNAME=ib0\n")
    a, b, c = network.hosts("ABC")
    ways = [
        (a, [], {}),
        (b, [f"--local-addr={b.address}"], {}),
        (c, [f"--local-addr={c.address}"], {"NCCL_CONF_FILE": "nccl.conf"}),
    ]
    jobs = [
        static(a.address, 3, rank, *flags, on=host, env=env) for rank, (host, flags, env) in enumerate(ways)
    ]
    records = [job.ends_with(0).records()[0] for job in jobs]
    assert [record.get("NCCL_SOCKET_IFNAME") for record in records] == [None, "=eth0", None]
    assert [record["GLOO_SOCKET_IFNAME"] for record in records] == ["eth0"] * 3


@pytest.mark.slow
def test_the_example_trains_across_three_hosts_of_different_sizes(network, launch):
    hosts = network.hosts("ABC")
    flags = ["--nnodes=3", "--rdzv-backend=c10d", f"--rdzv-endpoint={hosts[1].address}"]
    example = [ROOT / "examples" / "train_lm.py", "--steps=40"]
    env = {"OMP_NUM_THREADS": "1"}  # The hosts share one machine's cores.
    jobs = [
        launch(*flags, f"--nproc-per-node={size}", *example, on=host, env=env)
        for host, size in zip(hosts, (1, 2, 1), strict=True)
    ]
    first, middle, last = map(
        float, re.findall(r"loss (\S+)  workers 4", "".join(j.ends_with(0).out for j in jobs))
    )
    assert first > middle > last


@pytest.mark.slow
def test_own_names_that_map_to_loopback_or_to_nothing(network, c10d):
    a, b, c = network.hosts("ABC")
    a.learn("A", "127.0.1.1")
    b.learn("B", "127.0.1.1")
    for host in (b, c):
        host.learn("A", a.address)
    jobs = [c10d("A", 3, script="all_reduce.py", on=host) for host in (a, b, c)]
    assert_one_group(jobs, ["eth0"] * 3, a.address)


@pytest.mark.slow
def test_workers_use_the_network_that_the_rendezvous_worked_on(network, c10d):
    a, b = network.host("A", interface="ens5"), network.host("B", interface="ib0")
    for number, host in enumerate((a, b), 1):
        host.run(
            "ip link add docker0 type bridge; ip addr add 172.17.0.1/16 dev docker0; ip link set docker0 up"
        )
        network.plug(host, f"lone{number}", "eth0", f"10.88.0.{number}/24")
        host.learn(host.name, f"10.88.0.{number}")
    a.learn("head", "10.88.0.1")
    b.learn("head", a.address)
    assert_one_group(
        [c10d("head", 2, script="all_reduce.py", on=host) for host in (a, b)], ["ens5", "ib0"], a.address
    )


@pytest.mark.slow
def test_local_addr_chooses_another_network(network, c10d):
    a, b = hosts = network.hosts("AB")
    for number, host in enumerate(hosts, 1):
        network.plug(host, "fast", "fast0", f"10.99.0.{number}/24")
        host.learn("B", "10.99.0.2")
    addresses = {a: "10.99.0.1", b: "B"}
    jobs = [c10d(a.address, 2, f"--local-addr={addresses[h]}", script="all_reduce.py", on=h) for h in hosts]
    assert_one_group(jobs, ["fast0"] * 2, "10.99.0.1", for_nccl=True)


@pytest.mark.slow
def test_ipv6_only(network, static):
    hosts = network.hosts("AB", ipv6=True)
    jobs = [static("fd77::1", 2, rank, script="all_reduce.py", on=host) for rank, host in enumerate(hosts)]
    assert_one_group(jobs, ["eth0"] * 2, "fd77::1")


@pytest.mark.slow
def test_a_name_that_resolves_late_even_on_its_own_host(network, c10d):
    a, b = network.hosts("AB")
    jobs = [c10d("worker-0:23456", 2, on=host) for host in (a, b)]
    for job in jobs:
        job.wait_for("waiting for the endpoint worker-0:23456: name not found")
    b.learn("worker-0", a.address)
    jobs[1].wait_for("waiting for the endpoint worker-0:23456: connection refused")
    a.learn("worker-0", a.address)
    assert [job.ends_with(0).records()[0]["RANK"] for job in jobs] == ["0", "1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("endpoint", "obstacle"),
    [
        ("nowhere", r"the endpoint nowhere:29400: name not found \(DNS"),
        ("10.77.0.2", "the endpoint 10.77.0.2:29400: connection refused"),
        ("10.77.0.3", "the endpoint 10.77.0.3:29400: no answer"),
        ("10.77.0.1", r"more nodes: 1 of 4 nodes here \(A\)"),
        ("localhost", "more nodes: 1 of 4 .* is loopback, so A cannot meet nodes on other machines"),
    ],
)
def test_the_last_error_says_what_the_wait_was_for(network, c10d, endpoint, obstacle):
    a, _, c = network.hosts("ABC")
    network.cut(c)
    a.run("ip neigh add 10.77.0.3 lladdr 02:00:00:00:00:03 dev eth0")
    job = c10d(endpoint, 4, "--rdzv-conf=join_timeout=4", on=a).ends_with(200)
    *waiting, last, _ = job.err.splitlines()
    assert re.match(f"reconvene: waiting for {obstacle}", waiting[-1])
    assert re.match(f"reconvene: gave up after 4 s waiting for {obstacle}", last)


@pytest.mark.slow
def test_a_resolver_that_drops_packets_is_never_asked(network, c10d, launch):
    a, b = hosts = network.hosts("AB")
    for host in hosts:
        host.drop_lookups()
    b.learn("A", a.address)
    assert_one_group(
        [c10d("A", 2, script="all_reduce.py", on=host) for host in hosts], ["eth0"] * 2, a.address
    )
    c10d("A", 1, script="all_reduce.py", on=a).ends_with(0)
    assert [host.lookups_waiting() for host in hosts] == [0, 0]


def test_a_lookup_that_hangs_holds_up_neither_the_next_one_nor_the_exit(network, c10d):
    a, b = network.hosts("AB")
    b.drop_lookups()
    jobs = [c10d(a.address, 2, on=a), c10d("head", 2, on=b)]
    jobs[1].wait_for("no answer from the DNS resolver")
    assert b.lookups_waiting()
    b.learn("head", a.address)
    assert [job.ends_with(0).records()[0]["RANK"] for job in jobs] == ["0", "1"]


def test_a_loopback_endpoint_with_a_second_host_names_both(network, static):
    a, b = network.hosts("AB")
    for job in [static("127.0.0.1", 2, 0, on=a), static(a.address, 2, 1, on=b)]:
        assert (
            "A was given a loopback endpoint" in job.ends_with(2).err and "and B came from another" in job.err
        )


@pytest.mark.slow
def test_a_hard_coded_store_address_works_across_hosts_and_restarts(network, static, write):
    hosts = network.hosts("AB")
    script = write(
        "fixed.py",
        """
        import torch.distributed as dist, kit
        dist.init_process_group("gloo", init_method="tcp://10.77.0.1:29500", rank=kit.rank(), world_size=2)
        dist.barrier()
        dist.destroy_process_group()
        exit(0 if kit.restarts() else 3)
        """,
    )
    for job in [
        static("10.77.0.1", 2, n, "--max-restarts=1", script=script, on=h) for n, h in enumerate(hosts)
    ]:
        assert "restart 1 of 1" in job.ends_with(0).err
