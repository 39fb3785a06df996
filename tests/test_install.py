"""Installing as users do, into a new environment that has no torch."""

import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, need

pytestmark = pytest.mark.slow

RANK_0_SERVES = """
    import os, socket, time
    assert os.environ["TORCHELASTIC_USE_AGENT_STORE"] == "False"
    master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if os.environ["RANK"] == "0":
        print(socket.create_server(master).accept()[0].recv(99).decode())
    else:
        while (peer := socket.socket()).connect_ex(master):
            time.sleep(0.01)
        peer.send(b"hello from rank 1")
"""


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_a_job(launch, write, tmp_path, source):
    copy = tmp_path / "copy"
    shutil.copytree(ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", copy)
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    else:
        need("git")
        identity = (
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
            "-c",
            "commit.gpgsign=false",
        )
        for command in (["init"], ["add", "."], [*identity, "commit", "--message=test"]):
            run("git", *command, cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    run(sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python", "install", requirement)
    shutil.rmtree(copy)

    installed = (str(tmp_path / "venv/bin/reconvene"), "run")
    job = launch(
        "--nproc-per-node=2", write("job.py", RANK_0_SERVES), launcher=installed, env={"PYTHONPATH": ""}
    )
    assert job.ends_with(0).out == "hello from rank 1\n"
    assert "warm start" not in job.err
