"""`--numa-binding` on made-up machines: a sysfs tree in a folder, and a list of devices."""

import os
import sys
import types

import pytest

from reconvene.agent.numa import CannotBind, Machine
from reconvene.forkserver.parent import PREFORK_NAME
from reconvene.spec import NumaMode
from tests.scripts import living
from tests.support import SCRIPTS, unavailable, until

# Two sockets of two nodes, each with six cores of two threads. A node's cores share caches as 2 + 4.
NODES = [[*range(6 * node, 6 * node + 6), *range(24 + 6 * node, 30 + 6 * node)] for node in range(4)]
GPU_NODES = [1, 0, 1, 1, 1, 3, -1]
# It stands in for torch where the agent lists the devices, and shows the agent the made-up sysfs.
SITECUSTOMIZE = """
import os, sys, types
command = " ".join(sys.orig_argv)
if "get_device_properties" in command:
    buses = [int(each) for each in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",") if each]
    Bag = types.SimpleNamespace
    devices = [Bag(pci_domain_id=0, pci_bus_id=0xA0 + bus, pci_device_id=0) for bus in buses]
    cuda = Bag(device_count=devices.__len__, get_device_properties=devices.__getitem__)
    accelerator = Bag(is_available=lambda: bool(buses), current_accelerator=lambda: "cuda")
    sys.modules["torch"] = Bag(accelerator=accelerator, get_device_module=lambda _: cuda)
elif "-m reconvene " in command or "reconvene.agent.daemon" in command:
    import pathlib, reconvene.agent.numa
    reconvene.agent.numa.SYSFS = pathlib.Path(os.environ["SYSFS"])
"""
LIBRARY = """
import ctypes, os, signal, threading
CPUS_AT_IMPORT, IMPORTED_BY = sorted(os.sched_getaffinity(0)), ctypes.CDLL(None).getpid()
def start():
    threading.Thread(target=signal.pause, daemon=True).start()
os.register_at_fork(after_in_child=start)
"""
WORKER = """
import os, sys, pool, kit
pool.start()
cpus = {tuple(sorted(os.sched_getaffinity(int(thread)))) for thread in os.listdir("/proc/self/task")}
kit.record(cpus=list(cpus), at_import=pool.CPUS_AT_IMPORT, warm=pool.IMPORTED_BY != os.getpid())
if os.environ.get("FAIL") and not kit.restarts():
    kit.meet("recorded")
    kit.wait_for("fail")
    sys.exit(1)
"""


def address(gpu):
    return f"0000:{0xA0 + gpu:02x}:00.0"


def listed(cpus):
    return ",".join(map(str, cpus))


def make_sysfs(root, nodes, gpu_nodes):
    files = {f"bus/pci/devices/{address(gpu)}/numa_node": node for gpu, node in enumerate(gpu_nodes)}
    files |= {f"devices/system/node/{name}": f"0-{len(nodes) - 1}" for name in ("possible", "online")}
    for node, cpus in enumerate(nodes):
        files[f"devices/system/node/node{node}/cpulist"] = listed(cpus)
        for cpu in cpus:
            core = listed(each for each in cpus if each % 24 == cpu % 24)
            last_cache = listed(each for each in cpus if (each % 6 < 2) == (cpu % 6 < 2))
            own = {"topology/physical_package_id": node // 2, "topology/thread_siblings_list": core}
            caches = [("Data", 1, core), ("Instruction", 4, listed(cpus)), ("Unified", 3, last_cache)]
            for index, cache in enumerate(caches):
                own |= zip(
                    (f"cache/index{index}/{name}" for name in ("type", "level", "shared_cpu_list")),
                    cache,
                    strict=True,
                )
            files |= {f"devices/system/cpu/cpu{cpu}/{name}": text for name, text in own.items()}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.fixture(scope="module")
def sysfs(tmp_path_factory):
    return make_sysfs(tmp_path_factory.mktemp("sys"), NODES, GPU_NODES)


def machine(sysfs, allowed=range(48), gpus=7):
    return Machine(sysfs, [address(gpu) for gpu in range(gpus)], set(allowed))


@pytest.mark.parametrize(
    ("mode", "gpu", "cores"),
    [
        ("node", 0, range(6, 12)),
        ("node", 6, range(6)),
        ("socket", 5, range(12, 24)),
        ("exclusive", 2, [8, 9]),
        ("exclusive", 4, [11]),
        ("core-complex", 0, [8, 9, 10, 11]),
        ("core-complex", 2, [6, 7]),
        ("core-complex", 3, [8, 9, 10, 11]),
    ],
)
def test_each_mode_gives_whole_cores_near_the_gpu(sysfs, mode, gpu, cores):
    assert machine(sysfs).cpus_for(gpu, NumaMode(mode)) == [*cores, *(core + 24 for core in cores)]


@pytest.mark.parametrize("allowed", [range(48), range(3, 40), [*range(0, 24, 2), 31, 33]])
def test_every_mode_agrees_with_torch_on_every_gpu(sysfs, monkeypatch, allowed):
    import torch

    binding = pytest.importorskip("torch.numa.binding", reason="this torch has no NUMA binding")
    Bag = types.SimpleNamespace
    devices = [Bag(pci_domain_id=0, pci_bus_id=0xA0 + gpu, pci_device_id=0) for gpu in range(7)]
    cuda = Bag(
        is_available=lambda: True,
        current_accelerator=lambda: torch.device("cuda"),
        device_count=devices.__len__,
        get_device_properties=devices.__getitem__,
    )

    def moved(path):
        return sysfs / os.path.relpath(path, "/sys")

    seen = Bag(path=os.path, listdir=lambda path: os.listdir(moved(path)))
    seen.sched_getaffinity = lambda _: set(allowed)
    monkeypatch.setattr(binding, "os", seen)
    monkeypatch.setattr(binding, "open", lambda path: moved(path).open(), raising=False)
    monkeypatch.setattr(binding, "torch", Bag(cuda=cuda, accelerator=cuda, get_device_module=lambda _: cuda))
    choose = binding._get_logical_cpus_to_bind_to
    index = choose.__code__.co_varnames[0]  # Its name differs between releases.
    assert list(binding.AffinityMode) == list(NumaMode)
    for mode in NumaMode:
        options = binding.NumaOptions(binding.AffinityMode(mode))
        theirs = [sorted(choose(**{index: gpu}, numa_options=options)) for gpu in range(7)]
        assert [machine(sysfs, allowed).cpus_for(gpu, mode) for gpu in range(7)] == theirs


def test_a_socket_may_have_nodes_with_no_usable_cpu(sysfs):
    assert machine(sysfs, [7, 8, 20]).cpus_for(0, NumaMode.SOCKET) == [7, 8]


@pytest.mark.parametrize(
    ("options", "gpu", "mode", "reason"),
    [
        ({}, 7, "node", "there is no GPU 7"),
        ({"gpus": 8}, 7, "node", "cannot read .*0000:a7:00.0/numa_node: No such file"),
        ({"allowed": [0, 1]}, 0, "node", "may use no CPU of NUMA node 1"),
        ({"allowed": [6, 7, 30, 31]}, 0, "exclusive", "fewer usable cores than its 4 GPUs"),
    ],
)
def test_what_cannot_be_bound_has_a_reason(sysfs, options, gpu, mode, reason):
    with pytest.raises(CannotBind, match=reason):
        machine(sysfs, **options).cpus_for(gpu, NumaMode(mode))


@pytest.fixture
def cpus():
    if len(found := sorted(os.sched_getaffinity(0))) < 2:
        unavailable("binding needs two CPUs")
    return found


@pytest.fixture
def bound(launch, write, tmp_path, cpus):
    """Starts a launcher on a machine where GPU 0 is near our second CPU, and GPU 1 near our first."""
    write("site-packages/sitecustomize.py", SITECUSTOMIZE)
    write("site-packages/pool.py", LIBRARY)
    write("s.py", WORKER)
    launch.env["SYSFS"] = str(make_sysfs(tmp_path / "sys", [cpus[:1], cpus[1:2]], [1, 0]))
    launch.env["PYTHONPATH"] = f"{tmp_path}/site-packages:{SCRIPTS}"
    launch.env.pop("CUDA_VISIBLE_DEVICES", None)
    return lambda *flags, **env: launch("--numa-binding=node", *flags, "s.py", env=env)


def column(job, name):
    return [record[name] for record in job.ends_with(0).by_rank()]


def test_every_thread_of_a_warm_worker_is_bound_also_in_a_preforked_one(bound, cpus, write):
    job = bound("--nproc-per-node=2", "--max-restarts=1", FAIL="1")
    until(lambda: len(living.such_that(job.processes(), lambda p: p.name() == PREFORK_NAME)) == 3, "forks")
    write("fail", "")
    assert column(job, "cpus") == [[cpus[1:2]]] * 2 + [[cpus[:1]]] * 2
    assert column(job, "warm") == [True] * 4


@pytest.mark.parametrize(
    ("flags", "env", "said"),
    [(["--no-warm"], {}, False), ([], {"OMP_PROC_BIND": "true"}, True), ([], {"OMP_NUM_THREADS": ""}, True)],
)
def test_cold_workers_are_bound_before_their_imports(bound, cpus, flags, env, said):
    job = bound("--nproc-per-node=2", *flags, **env)
    assert column(job, "at_import") == [cpus[1:2], cpus[:1]]
    assert ("no warm start, as --numa-binding gives workers different CPUs" in job.err) == said


def test_libraries_are_preloaded_on_the_cpus_that_all_workers_have(bound, cpus):
    job = bound()
    assert (column(job, "at_import"), column(job, "warm")) == ([cpus[1:2]], [True])


def test_a_virtual_local_rank_is_bound_by_the_gpu_that_it_stands_for(bound, cpus):
    job = bound("--nproc-per-node=2", "--virtual-local-rank", CUDA_VISIBLE_DEVICES="1,0")
    assert column(job, "cpus") == [[cpus[:1]], [cpus[1:2]]]


def test_a_task_among_others_is_bound_by_its_local_rank_on_the_host(bound, cpus, port):
    tasks = {"PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"}
    jobs = [bound(f"--master-port={port}", **tasks, PMI_RANK=rank, MPI_LOCALRANKID=rank) for rank in "01"]
    assert [column(job, "cpus") for job in jobs] == [[[cpus[1:2]]], [[cpus[:1]]]]


def test_workers_without_a_gpu_run_unbound_and_one_line_says_so(bound, cpus):
    some, none = (bound("--nproc-per-node=2", CUDA_VISIBLE_DEVICES=devices) for devices in ("1", ""))
    assert column(some, "cpus") == [[cpus[:1]], [cpus]] and column(none, "cpus") == [[cpus]] * 2
    assert "leaves 1 of 2 workers unbound: there is no GPU 1" in some.err
    assert "leaves the workers unbound: torch finds no GPU here" in none.err


def test_numa_options_bind_one_launch_and_not_the_next(bound, launch, write, cpus):
    script = write("caller.py", """
        import os, types
        import reconvene as rc
        for options in (types.SimpleNamespace(affinity_mode="exclusive"), None):
            config = rc.LaunchConfig(1, 1, 1, numa_options=options)
            print(rc.elastic_launch(config, lambda: sorted(os.sched_getaffinity(0)))()[0])
        """)  # fmt: skip
    assert launch(script, launcher=[sys.executable]).ends_with(0).out == f"{cpus[1:2]}\n{cpus}\n"


@pytest.mark.slow
def test_a_replacement_is_bound_like_the_worker_that_it_replaces(bound, write, cpus):
    write("s.py", """
        import os, kit, reconvene as rc, torch.distributed as dist
        rc.init()

        @rc.elastic
        def train(state):
            kit.record(cpus=sorted(os.sched_getaffinity(0)))
            state.commit()
            dist.barrier()
            if kit.rank() == 1 and not os.path.exists("killed"):
                kit.touch("killed")
                os.kill(os.getpid(), 9)
            dist.barrier()

        train(rc.State(step=0))
        """)  # fmt: skip
    job = bound("--nproc-per-node=2", "--max-restarts=1")
    assert column(job, "cpus") == [cpus[1:2]] * 2 + [cpus[:1]] * 2
    assert len(set(column(job, "pid"))) == 3
