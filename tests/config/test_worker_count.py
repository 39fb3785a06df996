import os
import sys
import uuid
from pathlib import Path

import pytest

from reconvene.config.worker_count import usable_cpus
from tests.support import SCRIPTS, need


@pytest.mark.parametrize("kind", ["auto", "cpu"])
def test_follows_the_affinity_mask(launch, kind):
    need("taskset")
    one_cpu = ("taskset", "-c", str(min(os.sched_getaffinity(0))))
    job = launch(f"--nproc-per-node={kind}", SCRIPTS / "show.py", prefix=one_cpu).ends_with(0)
    assert [record["WORLD_SIZE"] for record in job.records()] == ["1"]


@pytest.mark.parametrize(
    ("membership", "mount", "files", "expected"),
    [
        (
            "0::/a/b",
            "/ {} rw - cgroup2 none rw",
            {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"},
            3,
        ),
        ("0::/a", "/ {} rw shared:1 - cgroup2 none rw", {"a/cpu.max": "max 100000"}, 64),
        ("0::/", "/ {} rw - cgroup2 none rw", {"cpu.max": "10000 100000"}, 1),
        (
            "3:cpu,cpuacct:/docker/x",
            "/docker/x {} rw - cgroup cgroup rw,cpu,cpuacct",
            {"cpu.cfs_quota_us": "400000\n", "cpu.cfs_period_us": "100000\n"},
            4,
        ),
        (
            "3:cpu:/",
            "/ {} rw - cgroup cgroup rw,cpu",
            {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "1"},
            64,
        ),
    ],
)
def test_reads_quotas_of_both_cgroup_versions(
    tmp_path, write, monkeypatch, membership, mount, files, expected
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    write("cgroup", membership)
    write("mountinfo", "30 20 0:26 " + mount.format(tmp_path / "groups"))
    for name, text in files.items():
        write(f"groups/{name}", text)
    assert usable_cpus(tmp_path) == expected


def test_follows_a_real_quota(launch):
    root = Path("/sys/fs/cgroup/cpu")
    if not os.access(root / "cgroup.procs", os.W_OK):
        pytest.skip("needs a writable version 1 CPU cgroup")
    group = root / f"reconvene-test-{uuid.uuid4().hex}"
    group.mkdir()
    try:
        (group / "cpu.cfs_quota_us").write_text("90000")
        enter = ("sh", "-c", f'echo $$ > {group}/cgroup.procs; exec "$@"', "-")
        job = launch("--nproc-per-node=auto", SCRIPTS / "show.py", prefix=enter).ends_with(0)
    finally:
        launch.close()
        group.rmdir()
    assert [record["WORLD_SIZE"] for record in job.records()] == ["1"]


def test_devices_are_counted_by_torch_in_a_child(launch, write):
    write("fake/torch-9.dist-info/METADATA", "Name: torch\nVersion: 9\n")
    write(
        "fake/torch.py",
        "class cuda: is_available, device_count = lambda: True, lambda: 3\naccelerator = cuda",
    )
    code = "from reconvene.config.worker_count import *\n"
    code += "print(*map(worker_count, ['gpu', 'auto']), 'torch' in sys.modules)"
    job = launch(code, launcher=(sys.executable, "-c"), env={"PYTHONPATH": "fake"})
    assert job.ends_with(0).out == "3 3 False\n"
