"""`mpirun reconvene run` under the real Open MPI and MPICH."""

import pytest

from tests.support import SCRIPTS, need
from tests.support.jobs import RECONVENE

pytestmark = pytest.mark.slow

OPEN_MPI = ("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe")
NAMES = ("host", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "total")


def places(job):
    return [" ".join(str(record[name]) for name in NAMES) for record in job.by_rank()]


@pytest.mark.parametrize("mpirun", [OPEN_MPI, ("mpirun.mpich",)], ids=["Open MPI", "MPICH"])
def test_on_one_host_no_flags_are_needed(network, launch, mpirun):
    need(mpirun[0])
    job = launch("-n", 2, *RECONVENE, SCRIPTS / "placed.py", launcher=mpirun, on=network.host("A"))
    assert places(job.ends_with(0)) == ["A 0 2 0 2", "A 1 2 0 2"]


def test_on_several_hosts_it_needs_an_address(network, launch, write, tmp_path):
    need("mpirun.mpich")
    hosts = network.hosts("AB")
    for host in hosts:
        host.learn("A", hosts[0].address)
    write("enter", f'#!/bin/sh\nshift\nexec {" ".join(hosts[1].prefix)} sh -c "$*"\n')
    (tmp_path / "enter").chmod(0o755)
    mpirun = (
        "mpirun.mpich",
        "-launcher",
        "rsh",
        "-launcher-exec",
        tmp_path / "enter",
        "-hosts",
        "A,B",
        "-n",
        "3",
    )
    lost = launch(*mpirun, *RECONVENE, SCRIPTS / "placed.py", launcher=(), on=hosts[0])
    assert lost.wait() and "give --master-addr" in lost.err
    job = launch(*mpirun, *RECONVENE, "--master-addr=A", SCRIPTS / "placed.py", launcher=(), on=hosts[0])
    assert places(job.ends_with(0)) == ["A 0 2 0 3", "B 0 1 1 3", "A 1 2 0 3"]
