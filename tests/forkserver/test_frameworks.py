"""Real framework scripts, fully preloaded, against torchrun."""

import re

import pytest

from tests.support import SCRIPTS
from tests.support.jobs import RECONVENE, TORCHRUN

pytestmark = pytest.mark.slow

# Notes which process runs a module's code, without being on the script's path of imports.
WITNESS = """
    import io, sys
    def witness(event, arguments):
        if event == "exec" and arguments[0].co_filename.endswith({files}):
            with io.FileIO("imports", "a") as log:
                log.write(arguments[0].co_filename.encode() + b"\\n")
    sys.addaudithook(witness)
"""


@pytest.fixture
def compare(launch, write, tmp_path):
    def run(script, heavy_modules):
        write("witness/sitecustomize.py", WITNESS.format(files=heavy_modules))
        seen = []
        for name, launcher, path in (
            ("theirs", TORCHRUN, f"{SCRIPTS}/rare_gc:"),
            ("ours", RECONVENE, "witness:"),
        ):
            env = {"PYTHONPATH": f"{path}{SCRIPTS}", "HF_HOME": f"{tmp_path}/hub", "HF_HUB_OFFLINE": "1"}
            job = launch("--nproc-per-node=2", SCRIPTS / script, name, launcher=launcher, env=env).ends_with(
                0
            )
            files = (str(path.relative_to(tmp_path / name)) for path in (tmp_path / name).rglob("*"))
            records = [
                {key: value for key, value in record.items() if key != "pid"} for record in job.by_rank()
            ]
            seen.append((records, sorted(re.sub(r"cache-\w+", "cache", file) for file in files)))
        assert seen[0] == seen[1]
        assert "warm start" not in job.err
        assert len((tmp_path / "imports").read_text().splitlines()) == len(heavy_modules)
        losses = seen[1][0][0]["losses"]
        assert len(losses) >= 8 and losses[-1] < losses[0]
        return seen[1]

    return run


def test_lightning(compare):
    heavy = ("/lightning/__init__.py", "/torchmetrics/__init__.py", "/torch/_dynamo/__init__.py")
    records, files = compare("with_lightning.py", heavy)
    assert [record["ran_here"] for record in records] == [[True, True], [None, None]]
    assert sum(file.endswith(".ckpt") for file in files) == sum(file.endswith(".csv") for file in files) == 1


def test_trainer_and_datasets(compare):
    heavy = (
        "/transformers/trainer.py",
        "/modeling_gpt2.py",
        "/arrow_dataset.py",
        "/torch/_dynamo/__init__.py",
    )
    records, files = compare("with_trainer.py", heavy)
    assert [record["made_by"] for record in records] == [[0], [1]]
    assert files.count("data/cache.arrow") == 3  # One that the ranks share, and one of each rank's own.
    assert "run/checkpoint-8/model.safetensors" in files
