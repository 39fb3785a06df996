"""`reconvene run` with a list of hosts, over real sshd."""

import signal

import psutil
import pytest

from tests.support import SCRIPTS, need, until

pytestmark = pytest.mark.slow

AWKWARD = ["it's", 'a "b"', "$HOME `id` \\", "", "two\nlines", "*", "é;&|", "--hosts"]
WAITING = "import kit\nkit.record()\nkit.wait_for('never')"


def test_one_command_runs_a_job_on_every_host_with_its_words_and_variables(cluster, launch, write):
    cluster.add("ba")
    script = write("s.py", """
        import os, socket, sys, torch, torch.distributed as dist, kit
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        names = ["SECRET", "CUDA_VISIBLE_DEVICES", "RECONVENE_TOKEN", "LOCAL_RANK"]
        names += ["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"]
        kit.record(host=socket.gethostname(), argv=sys.argv[1:], total=total.item(), stdin=sys.stdin.read(),
                   **{name: os.environ.get(name) for name in names})
        kit.wait_for("seen")
        dist.barrier()
        """)  # fmt: skip
    devices = {f"{name}_VISIBLE_DEVICES": "7" for name in ("CUDA", "HIP", "ROCR")}
    env = {"SECRET": "a 'b'\nc", "RECONVENE_TOKEN": "hunter2", **devices}
    job = launch("-H", "b:2,localhost,a", script, *AWKWARD, on=cluster.desk, env=env)
    job.wait_for("RANK.*total", 4)
    commands = " ".join(" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]))
    assert "hunter2" not in commands and env["SECRET"] not in commands
    write("seen", "")
    records = job.ends_with(0).by_rank()
    assert [(r["host"], r["LOCAL_RANK"]) for r in records] == [
        ("b", "0"),
        ("b", "1"),
        ("desk", "0"),
        ("a", "0"),
    ]
    for name in devices:
        assert [record[name] for record in records] == [None, None, "7", None]
    for record in records:
        assert (record["argv"], record["total"], record["stdin"]) == (AWKWARD, 4, "")
        assert (record["SECRET"], record["RECONVENE_TOKEN"]) == (env["SECRET"], None)


def test_a_failure_is_told_once_with_the_workers_status(cluster, launch, write):
    cluster.add("ab", port=2222)
    write("hosts", "# two\r\na\r\nb slots=2\r\n")
    script = write(
        "s.py", "import kit, sys\nkit.meet('m')\nsys.exit(7) if kit.rank() == 2 else kit.wait_for('x')"
    )
    flags = ("--hostfile=hosts", "--ssh-port=2222", f"--ssh-identity-file={cluster.folder}/id")
    job = launch(*flags, script, on=cluster.desk).ends_with(7)
    assert job.err.count("FAILED: rank 2 (local rank 1 on b") == 1
    assert "this is node" not in job.err


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_the_launchers_end_leaves_nothing_on_any_host(cluster, launch, write, signum):
    cluster.add("ab")
    script = write(
        "s.py", f"import subprocess\nsubprocess.Popen(['sleep', '999'], start_new_session=True)\n{WAITING}"
    )
    job = launch("-H", "a,b", script, on=cluster.desk)
    job.wait_for("RANK", 2)
    job.signal(signum)
    job.ends_with(130 if signum == signal.SIGINT else -signum)
    until(cluster.is_idle, "the hosts to be idle")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("refuses", "cannot reach b: ssh: connect to host .* refused"),
        ("is silent", "cannot reach b: no answer within 20 s"),
    ],
)
def test_an_unreachable_host_is_named(cluster, launch, write, fault, words):
    cluster.add("ab")
    if fault == "refuses":
        cluster.power_off("b")
    else:
        cluster.desk.run(f"ip neigh add {cluster.hosts['b'].address} lladdr 02:00:00:00:00:01 dev eth0")
    job = launch("-H", "a,b", "--start-timeout=20", write("s.py", WAITING), on=cluster.desk)
    job.ends_with(200).wait_for(words)


@pytest.mark.parametrize("endpoint_on", ["the launcher", "a host"])
def test_hosts_that_have_no_route_back_to_where_ssh_came_from(cluster, launch, endpoint_on):
    need("nft")
    cluster.add("ab")
    cluster.desk.run("ip addr add 10.77.0.99/24 dev eth0")
    rule = f"ip daddr {cluster.desk.address} tcp flags syn / syn,ack drop;"
    cluster.desk.run(
        f"echo 'table ip t {{ chain c {{ type filter hook input priority 0; {rule} }}; }}' | nft -f -"
    )
    at_a_host = f"--rdzv-endpoint={cluster.hosts['a'].address}"
    flag = at_a_host if endpoint_on == "a host" else "--local-addr=10.77.0.99"
    assert len(launch("-H", "a,b", flag, SCRIPTS / "show.py", on=cluster.desk).ends_with(0).records()) == 2


def test_a_mistake_that_shows_on_the_hosts_names_one(cluster, launch):
    cluster.add("a")
    launch("-H", "a", "nowhere.py", on=cluster.desk).ends_with(2).wait_for("a: cannot find the script")
    launch("-H", "a", "--no-python", "nowhere", on=cluster.desk).ends_with(2).wait_for(
        "a: cannot find the program"
    )


def test_a_job_of_fixed_size_ends_when_a_host_is_lost(cluster, launch, write):
    cluster.add("ab")
    job = launch("-H", "a,b", write("s.py", WAITING), on=cluster.desk)
    job.wait_for("RANK", 2)
    cluster.power_off("b")
    job.ends_with(201).wait_for("lost b")


def test_an_unmodified_script_follows_a_discovery_script_that_fails_now_and_then(cluster, launch, write):
    cluster.add("ab")
    write("hosts", "a")
    job = launch("--host-discovery-script=cat hosts", SCRIPTS / "member.py", on=cluster.desk)
    job.wait_for('"size": 1')
    write("hosts", "a b c")
    job.wait_for("line 1: cannot read 'a b c'.*trying again")
    write("hosts", "a\nb:2")
    job.wait_for('"size": 3', 3)
    write("done", "")
    job.ends_with(0)
