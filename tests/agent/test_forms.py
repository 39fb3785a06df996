import json
import os
import pty
import select
import signal
import socket
import subprocess
import sys
import termios

import psutil
import pytest

from tests.scripts import living
from tests.support import SCRIPTS, until, without_waits

SHOW, ALL_REDUCE = SCRIPTS / "show.py", SCRIPTS / "all_reduce.py"
HARD_CODED = """
    import os, torch.distributed as dist, kit
    dist.init_process_group("gloo", init_method="tcp://{}", rank=kit.rank(), world_size=2)
    dist.barrier()
    dist.destroy_process_group()
    kit.record()
"""


@pytest.mark.slow
@pytest.mark.parametrize("start", ["--role=warm", "--no-warm"])
def test_a_group_forms(launch, start):
    job = launch("--nproc-per-node=3", start, ALL_REDUCE).ends_with(0)
    assert [record["total"] for record in job.records()] == [6, 6, 6]


def test_a_program_gets_its_arguments_as_typed(launch):
    job = launch("--nproc-per-node=2", "--no-python", "printf", r"%s|%s\n", "${local_rank}", "$(id); 'x'")
    assert sorted(job.ends_with(0).out.splitlines()) == ["0|$(id); 'x'", "1|$(id); 'x'"]


def test_a_program_gets_default_signal_handling(launch):
    def masks(*flags, **options):
        job = launch(*flags, "grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status", **options).ends_with(0)
        return [int(line.split()[1], 16) for line in job.out.splitlines()]

    # What runs the tests may ignore some signals itself, as a shell does for a background job.
    (blocked, ignored), (_, inherited) = masks("--no-python"), masks(launcher=())
    assert blocked == 0 and ignored & ~inherited == 0


def test_python_exec_wraps_each_worker(launch, write, tmp_path):
    write("wrapper", f'#!/bin/sh\nWRAPPED=$LOCAL_RANK exec {sys.executable} "$@"')
    (tmp_path / "wrapper").chmod(0o755)
    job = launch("--nproc-per-node=2", SHOW, env={"PYTHON_EXEC": "./wrapper"}).ends_with(0)
    assert [record["WRAPPED"] for record in job.by_rank()] == ["0", "1"]


def test_run_path_records_the_exception(launch, write, tmp_path):
    script = write("fail.py", "import sys\nraise KeyError(__name__, sys.argv)")
    job = launch("--run-path", "--log-dir=logs", script, "x").ends_with(1)
    (file,) = tmp_path.glob("logs/*/attempt_0/0/error.json")
    assert json.loads(file.read_text())["message"]["message"] == "KeyError: ('__main__', ['fail.py', 'x'])"
    assert str(file) in job.err


@pytest.mark.parametrize("start", ["--role=warm", "--no-warm"])
def test_pdb_works_on_a_terminal(launch, write, start):
    script = write("debug.py", "import os\nanswer = 6 * 7\nbreakpoint()\nprint('tty', os.isatty(1))")
    ours, theirs = pty.openpty()
    job = launch(start, script, prefix=("setsid", "--ctty"), stdin=theirs, stdout=theirs, stderr=theirs)
    screen = bytearray()

    def shows(text):
        if select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 4096))
        return text in screen

    for prompt, typed in [(b"(Pdb) ", b"p answer + 1\n"), (b"43\r\n", b"c\n"), (b"tty True", b"")]:
        until(lambda prompt=prompt: shows(prompt), lambda: screen)
        os.write(ours, typed)
    job.ends_with(0)
    os.close(ours)
    os.close(theirs)


def test_a_killed_worker_does_not_leave_the_terminal_raw(launch, write):
    script = write("raw.py", "import os, tty\ntty.setraw(0)\nos.kill(os.getpid(), 9)")
    ours, theirs = pty.openpty()
    before = termios.tcgetattr(theirs)
    launch(script, prefix=("setsid", "--ctty"), stdin=theirs, stdout=theirs).ends_with(137)
    assert termios.tcgetattr(ours) == before
    os.close(ours)
    os.close(theirs)


def test_pdb_works_through_pipes_and_tee(launch, write):
    job = launch("--tee=3", write("debug.py", "answer = 42\nbreakpoint()\npass"), stdin=subprocess.PIPE)
    job.wait_for(r"\(Pdb\) ")
    job.process.communicate(b"p answer\nc\n")
    assert "[default0]:(Pdb) 42\n" in job.ends_with(0).out


@pytest.mark.slow
def test_one_node_listens_on_loopback_only_and_the_agent_holds_no_torch(launch, tmp_path, port):
    flags = ["--nproc-per-node=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{port}"]
    job = launch(*flags, ALL_REDUCE, env={"HOLD": "go"})
    job.wait_for('"total"', times=2)
    held = living.each_of(job.processes(), lambda process: process.net_connections("inet"))
    listening = [each.laddr for sockets in held for each in sockets if each.status == psutil.CONN_LISTEN]
    assert listening and {address.ip for address in listening} <= {"127.0.0.1", "::1"}
    assert port not in {address.port for address in listening}
    assert not [each for each in psutil.Process(job.pid).memory_maps() if "/torch/" in each.path]
    (tmp_path / "go").touch()
    job.ends_with(0)


@pytest.mark.parametrize("flags", ["--rdzv-backend=c10d --rdzv-endpoint=localhost:{}", "--master-port={}"])
@pytest.mark.slow
def test_jobs_on_one_port_do_not_end_with_the_first(launch, tmp_path, port, flags):
    jobs = []
    for name in ("first", "second"):
        jobs.append(launch("--nproc-per-node=2", *flags.format(port).split(), ALL_REDUCE, env={"HOLD": name}))
        jobs[-1].wait_for('"total": 3', times=2)
    for name, job in zip(("first", "second"), jobs, strict=True):
        (tmp_path / name).touch()
        assert job.ends_with(0).out.count('"again": 3') == 2


@pytest.mark.slow
def test_a_script_that_seems_to_need_no_torch_gets_a_store_when_it_calls(launch, write):
    script = f"import subprocess, sys\nsys.exit(subprocess.call([sys.executable, '{SCRIPTS}/all_reduce.py']))"
    assert [each["total"] for each in launch(write("w.py", script)).ends_with(0).records()] == [1]


@pytest.mark.slow
def test_a_hard_coded_store_address_works(launch, write, port):
    script = write("fixed.py", HARD_CODED.format(f"localhost:{port}"))
    assert len(launch("--nproc-per-node=2", f"--master-port={port}", script).ends_with(0).records()) == 2


def test_a_hard_coded_address_that_cannot_work_fails_at_once_with_the_mend(launch, write, port):
    script = write("remote.py", HARD_CODED.format(f"head:{port}"))
    assert "env://" in launch("--master-addr=head", f"--master-port={port}", script).ends_with(2).err
    with socket.create_server(("127.0.0.1", port)):
        script = write("taken.py", HARD_CODED.format(f"localhost:{port}"))
        assert "env://" in launch(f"--master-port={port}", script).ends_with(2).err


def test_the_users_own_choices_stand(launch, write):
    write("nccl.conf", "NCCL_SOCKET_IFNAME=ib0\n")
    env = {"GLOO_SOCKET_IFNAME": "mine", "OMP_NUM_THREADS": "3", "NCCL_CONF_FILE": "nccl.conf"}
    job = launch("--nproc-per-node=2", SHOW, env=env).ends_with(0)
    assert all(r.items() >= env.items() and "NCCL_SOCKET_IFNAME" not in r for r in job.records())
    assert without_waits(job.err) == ""


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"HIP": "4,6", "CUDA": "0"}, [("4", "4", None), ("6", "6", None)]),
        ({"ROCR": "4,6"}, [("0", "0", "4,6"), ("1", "1", "4,6")]),
    ],
)
def test_virtual_local_ranks_on_rocm(launch, given, expected):
    env = {f"{name}_VISIBLE_DEVICES": value for name, value in given.items()}
    records = launch("--nproc-per-node=2", "--virtual-local-rank", SHOW, env=env).ends_with(0).by_rank()
    names = [f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "HIP", "ROCR")]
    assert [tuple(map(record.get, names)) for record in records] == expected


@pytest.mark.slow
def test_the_file_timer_ends_a_worker_that_overruns(launch, write):
    script = write(
        "slow.py",
        """
        import os, signal, time
        from torch.distributed.elastic.timer import FileTimerClient
        client = FileTimerClient(os.environ["TORCHELASTIC_TIMER_FILE"], signal.SIGABRT)
        client.acquire("released", time.time() + 1000)
        client.release("released")
        client.acquire("step", time.time() + 0.1)
        signal.pause()
        """,
    )
    job = launch(script, env={"TORCHELASTIC_ENABLE_FILE_TIMER": "1"}).ends_with(128 + signal.SIGABRT)
    assert "the timer 'step'" in job.err


def test_closed_standard_streams_are_no_obstacle(launch, write, tmp_path):
    script = write("quiet.py", "import kit\nprint('lost')\nkit.touch('ran')")
    launch(script, prefix=("sh", "-c", 'exec "$@" <&- >&- 2>&-', "-")).ends_with(0)
    assert (tmp_path / "ran").exists()
