import os
import re
import socket
import subprocess

import pytest

from tests.support import SCRIPTS, without_waits

CHATTY = """
    import sys, kit
    for number in range(20000):
        print(kit.rank(), number, "x" * 50)
    print("warned", file=sys.stderr)
    kit.touch("trained")
"""


@pytest.mark.parametrize("tee", ["0", "1"])
def test_awkward_output_arrives_whole_and_before_the_summary(launch, write, tmp_path, tee):
    script = write(
        "awkward.py",
        r"""
        import os, sys
        sys.stdout.buffer.write(b"\xff\xfe\x00 not text\n\n")
        with open(1, "wb", closefd=False) as out:
            out.write(b"y" * 10_000_000 + b"\n")
            out.write(b"".join(b"burst %d\n" % number for number in range(50_000)) + b"no line end")
        os._exit(3)
        """,
    )
    lines = [
        b"\xff\xfe\x00 not text",
        b"",
        b"y" * 10_000_000,
        *(b"burst %d" % n for n in range(50_000)),
        b"no line end",
    ]
    job = launch(f"--tee={tee}", "--log-dir=logs", script, stderr=subprocess.STDOUT).ends_with(3)
    prefix = b"[default0]:" if tee == "1" else b""
    output, _, summary = re.sub(rb"reconvene: waiting .*\n", b"", job.raw_out).partition(b"\nreconvene: ")
    assert output.split(b"\n") == [prefix + line for line in lines]
    assert summary.startswith(b"awkward.py FAILED")
    assert [file.read_bytes() for file in tmp_path.glob("logs/*/*/0/*")] == [b"\n".join(lines)] * int(tee)


def test_a_progress_bar_shows_while_it_runs(launch, write, tmp_path):
    script = write(
        "bar.py",
        r"""
        import kit
        for percent in (10, 20):
            print(f"\r{percent}%", end="")
            kit.wait_for(f"seen{percent}")
        print()
        """,
    )
    job = launch("--tee=1", script, env={"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "${rank}/${role_name}$x|"})
    for percent in (10, 20):
        job.wait_for(f"{percent}%")
        (tmp_path / f"seen{percent}").touch()
    assert job.ends_with(0).out == "\r0/default$x|10%\r0/default$x|20%\n"


def test_ranks_do_not_mix_within_a_line(launch, write):
    script = write(
        "w.py", "import kit\nfor number in range(3000): print(f'{kit.rank()} {number} ' + 'x' * 99)"
    )
    lines = launch("--nproc-per-node=3", script).ends_with(0).out.splitlines()
    assert sorted(lines) == sorted(
        f"{rank} {number} {'x' * 99}" for rank in range(3) for number in range(3000)
    )


def test_stdout_and_stderr_keep_their_order_in_one_file(launch, write):
    script = write("w.py", "import sys\nfor n in range(500): print(n, file=[sys.stdout, sys.stderr][n % 2])")
    job = launch(script, stderr=subprocess.STDOUT).ends_with(0)
    assert without_waits(job.out).split() == list(map(str, range(500)))


def test_a_closed_pipe_does_not_stop_training(launch, write, tmp_path):
    job = launch(write("w.py", CHATTY), stdout=subprocess.PIPE)
    job.process.stdout.close()
    assert job.ends_with(0).err.count("cannot write to standard output: Broken pipe") == 1
    assert (tmp_path / "trained").exists()


def test_a_full_console_does_not_stop_training(launch, write, tmp_path):
    with open("/dev/full", "wb") as full:
        launch(write("w.py", CHATTY), stdout=full, stderr=full).ends_with(0)
    assert (tmp_path / "trained").exists()


def test_a_full_disk_does_not_stop_training_or_the_console(launch, write, network, tmp_path):
    host = network.host("A")
    host.run(f"mkdir {tmp_path}/small; mount -t tmpfs -o size=64k none {tmp_path}/small")
    inside = ("sh", "-c", f'cd {tmp_path}; exec "$@"', "-")
    job = launch("--tee=3", "--log-dir=small", write("w.py", CHATTY), on=host, prefix=inside).ends_with(0)
    assert len(job.out.splitlines()) == 20000
    assert job.err.count("stdout.log: No space left on device") == 1


@pytest.mark.slow
def test_a_console_that_never_reads_does_not_block_a_stop(launch, write):
    script = write(
        "w.py",
        "import kit, sys\nprint('ready', file=sys.stderr)\nkit.wait_for('go')\nwhile 1: print('x' * 999)",
    )
    job = launch(script, stdout=subprocess.PIPE)
    job.wait_for("ready")
    write("go", "")
    job.process.stdout.read(1)
    job.process.terminate()
    job.ends_with(143).process.stdout.close()


def test_no_files_are_left_unless_something_was_written(launch, tmp_path):
    launch(SCRIPTS / "show.py").ends_with(0)
    job = launch(f"--log-dir={os.devnull}", "--tee=3", "--no-python", "printenv", "TORCHELASTIC_ERROR_FILE")
    assert job.ends_with(0).out == "[default0]:\n"
    assert list(tmp_path.glob("t/*")) == []
    launch("--redirects=1", "--master-port=0", "--rdzv-id=../up", SCRIPTS / "show.py").ends_with(0)
    assert len(list(tmp_path.glob("t/torchelastic_*/.._up_*/attempt_0/0/stdout.log"))) == 1


def test_an_error_on_closing_a_log_is_only_reported(launch, write):
    write(
        "nfs/sitecustomize.py",
        """
        import errno, os
        def close(descriptor, close=os.close):
            is_log = os.readlink(f"/proc/self/fd/{descriptor}").endswith(".log")
            close(descriptor)
            if is_log:
                raise OSError(errno.EDQUOT, "Disk quota exceeded")
        os.close = close
        """,
    )
    job = launch("--tee=1", "--no-python", "echo", "hello", env={"PYTHONPATH": "nfs"}).ends_with(0)
    assert "stdout.log: Disk quota exceeded" in job.err


def test_the_flag_for_the_prefix_beats_the_variable_and_can_name_the_host(launch):
    flags = ("--tee=1", "--log-line-prefix-template=${hostname}:${rank}: ", "--no-python")
    job = launch(*flags, "echo", "hello", env={"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "other"})
    assert job.ends_with(0).out == f"{socket.gethostname()}:0: hello\n"
