"""Every command in the manual's blocks, as typed, on hosts that have the names which it uses."""

import contextlib
import os
import re
import shutil
import signal
import sys

import pytest
import yaml

from tests.support import ROOT, SCRIPTS, need
from tests.support.etcd import Etcd
from tests.support.manual import PAGES, blocks

# These prepare the command that follows them.
SET_UP = r"export |\(umask |openssl "
KINDS = {
    "elsewhere": r"pip install|kubectl apply|\.ci/run",  # test_install.py, `make test-kubernetes` and CI.
    "make": r"make ",
    "simulator": r"python -m tests\.simulation",
    "manifest": r"reconvene manifest",
    "report": r"reconvene report",
    "export": r"reconvene export",
    "serve": r"reconvene serve",
    "mpirun": r"mpirun ",
    "ssh": r"reconvene .* (-H|--host)",
    "nodes": r"reconvene (run|deepspeed) .*--nnodes",
    "one node": r"reconvene (run|horovodrun|accelerate|deepspeed|launch)",
}


def commands():
    for page in PAGES:
        for block in blocks(page, "sh"):
            if block.startswith("#!"):  # The job file runs in schedulers/test_slurm.py.
                continue
            lines = [line for line in block.replace("\\\n", "").splitlines() if not line.startswith("#")]
            set_up = [line for line in lines if re.match(SET_UP, line)]
            for line in (line.partition("  #")[0].strip() for line in lines if line not in set_up):
                kind = next((kind for kind, pattern in KINDS.items() if re.match(pattern, line)), None)
                yield kind, "\n".join(set_up), line


def each(kind):
    distinct = dict.fromkeys(commands())
    found = [pytest.param(set_up, line, id=line) for its, set_up, line in distinct if its == kind]
    assert found
    return pytest.mark.parametrize(("set_up", "line"), found)


@pytest.fixture
def shell(launch, write, tmp_path):
    write("train.py", (SCRIPTS / "show.py").read_text())
    write("token", "secret")
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"

    def start(line, set_up="", env=(), **options):
        env = {"PATH": path, **dict(env)}
        return launch(f"{set_up}\nexec {line}", launcher=["bash", "-ec"], env=env, **options)

    return start


def ranks(*jobs):
    texts = (re.findall(r'\{"RANK": "(\d+)"', job.ends_with(0).out) for job in jobs)
    return sorted(int(rank) for found in texts for rank in found)


def number_after(flag, line, default):
    return int(found[1]) if (found := re.search(rf"{flag}[= ](?:\d+:)?(\d+)", line)) else default


def test_no_command_is_left_out():
    assert [line for kind, _, line in commands() if kind is None] == []


@pytest.mark.slow
@each("export")
def test_export(shell, set_up, line, tmp_path):
    shutil.copytree(ROOT / "tests/recovery/checkpoint/format_1", tmp_path / "checkpoints")
    assert "wrote 2 tensors of model" in shell(line, set_up).ends_with(0).err
    assert (tmp_path / line.split()[3]).stat().st_size


@pytest.mark.slow
@each("one node")
def test_on_one_node(shell, set_up, line):
    assert ranks(shell(line, set_up)) == list(
        range(number_after("(?:per-node|-np|num_processes|num_gpus)", line, 1))
    )


@each("nodes")
@pytest.mark.slow
def test_on_every_node(shell, network, tmp_path, set_up, line):
    need("openssl")
    hosts = network.hosts(["head", "b", "c", "d"][: number_after("--nnodes", line, 0)])
    shell("true", set_up).ends_with(0)
    with contextlib.ExitStack() as cleanup:
        names = {"head": hosts[0]}
        if "etcd" in line:
            (etcd := cleanup.enter_context(contextlib.closing(Etcd(network, tmp_path / "etcd")))).start()
            names |= {f"etcd{number}": host for number, host in enumerate(etcd.hosts.values(), 1)}
        jobs = []
        for rank, host in enumerate(hosts):
            for name, named in names.items():
                host.learn(name, named.address)
            jobs.append(
                shell(line.replace("--node-rank=1", f"--node-rank={rank}"), on=host, env={"HOLD": "done"})
            )
        size = len(hosts) * number_after("(?:per-node|num_gpus)", line, 1)
        for job in jobs:
            job.wait_for(f'"WORLD_SIZE": "{size}"', size // len(hosts))
        (tmp_path / "done").touch()
        assert set(ranks(*jobs)) == set(range(size))


@each("ssh")
@pytest.mark.slow
def test_over_ssh(shell, cluster, write, tmp_path, set_up, line):
    cluster.add("ab")
    write("hosts", "a\nb\n")
    (tmp_path / write("list-hosts.sh", "#!/bin/sh\necho a:8; echo b:8")).chmod(0o755)
    assert ranks(shell(line, set_up, on=cluster.desk)) == list(range(16))


@each("mpirun")
@pytest.mark.slow
def test_under_mpirun(shell, cluster, tmp_path, set_up, line):
    need("mpirun.openmpi", "openssl")
    cluster.add("ab")
    for host in cluster.hosts.values():
        host.learn("a", cluster.hosts["a"].address)
    # Not on the hosts' PATH, but Open MPI looks in the working folder too.
    (tmp_path / "reconvene").symlink_to(f"{os.path.dirname(sys.executable)}/reconvene")
    (tmp_path / "kit.py").symlink_to(SCRIPTS / "kit.py")
    line = line.replace("mpirun", "mpirun.openmpi --allow-run-as-root")
    assert ranks(shell(line, set_up, on=cluster.desk)) == list(range(16))


@each("serve")
def test_serving(shell, network, set_up, line):
    job = shell(line, set_up, on=(host := network.host("A")))
    job.wait_for("serving the rendezvous endpoint")  # It listens before it handles signals.
    assert host.run(f"ss -Hltn sport = :{number_after('--port', line, 0)}")
    job.signal(signal.SIGTERM)
    job.ends_with(0)


@pytest.mark.slow
@each("report")
def test_reporting(shell, tmp_path, set_up, line):
    shell(f"reconvene run {'--log-dir=logs' * ('logs/' in line)} train.py").ends_with(0)
    shell(line, set_up).ends_with(0)
    (page,) = tmp_path.glob("*.html")
    assert "train.py" in page.read_text()


@each("manifest")
def test_writing_a_manifest(shell, tmp_path, set_up, line):
    shell(line, set_up).ends_with(0)
    assert "Secret" in [each["kind"] for each in yaml.safe_load_all((tmp_path / "job.yaml").read_text())]


@each("simulator")
@pytest.mark.slow
def test_simulating(shell, set_up, line):
    fewer = re.sub(r"--seeds \d+", "", line) + " --seeds 3"
    assert shell(fewer, f"{set_up}\ncd {ROOT}").ends_with(0).out


@each("make")
def test_make_knows_the_target(shell, set_up, line):
    """Most of them would start this suite again. test_make.py runs the demo and builds the site."""
    assert ".venv/bin/" in shell(f"{line} --dry-run -C {ROOT}", set_up).ends_with(0).out
