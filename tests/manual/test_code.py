"""Every block of Python in the manual."""

import sys
import textwrap

import pytest

from tests.support import ROOT, without_waits
from tests.support.manual import PAGES, blocks

PYTHON = [sys.executable]


def code(page):
    return blocks(page if page in PAGES else f"docs/{page}.md", "python")


def test_no_block_is_left_out():
    counts = {page.removeprefix("docs/"): len(code(page)) for page in PAGES if code(page)}
    assert counts == {
        "README.md": 1,
        "checkpoints.md": 2,
        "dask.md": 4,
        "data.md": 1,
        "frameworks.md": 3,
        "from-horovod.md": 1,  # In horovod/test_horovodrun.py.
        "launch.md": 2,
        "recovery.md": 2,
        "testing.md": 3,
        "trackers.md": 2,  # In test_trackers.py.
        "warm-start.md": 1,
    }


@pytest.mark.slow
def test_the_tests_pass(write, launch):
    (readmes,), dasks = code("README.md"), code("dask")[2]
    renamed = [text.replace("test_sum", f"test_{number}") for number, text in enumerate([readmes, dasks])]
    job = launch(
        "-m", "pytest", "-Werror", write("test_it.py", "\n".join(code("testing") + renamed)), launcher=PYTHON
    )
    assert "= 7 passed in" in job.ends_with(0).out


@pytest.mark.slow
def test_the_launches_run(write, launch):
    job = launch(write("s.py", "\n".join(code("launch"))), launcher=PYTHON).ends_with(0)
    assert job.out == f"[{', '.join(['tensor([60])'] * 4)}]\n{{0: 'rank 0', 1: 'rank 1'}}\n"
    assert without_waits(job.err) == ""


@pytest.mark.slow
def test_the_dask_scripts_run(launch, write):
    job, local, _, group = code("dask")
    assert launch("--nproc-per-node=3", write("job.py", job)).ends_with(0).out == "285\n"
    assert launch(write("s.py", f"{local}\n{group}"), launcher=PYTHON).ends_with(0).out == "6\n[4, 4, 4, 4]\n"


@pytest.mark.slow
def test_the_recovering_script_runs_with_its_checkpoints_and_process_sets(launch, write, tmp_path):
    script, sets = code("recovery")
    before, inside = sets.split("# Inside the elastic function:\n")
    additions = "\n".join(
        ["critic_model, tensor = torch.nn.Linear(1, 1), torch.ones(1)", before, *code("checkpoints")]
    )
    script = script.replace("@rc.elastic\n", f"{additions}\n@rc.elastic\n")
    script = script.replace("    while loader", f"{textwrap.indent(inside, '    ')}    while loader")
    script += "print('sum', tensor.item())"
    out = launch("--nproc-per-node=3", write("train.py", script)).ends_with(0).out
    assert [out.count(text) for text in ("160 ", "sum 2.0", "sum 1.0")] == [3, 2, 1]
    assert [path.name for path in tmp_path.glob("checkpoints/commit-*")] == ["commit-000000160"]


@pytest.mark.slow
def test_the_streaming_script_reads_each_line_once(launch, write):
    for name, count in [("a", 70), ("b", 0), ("c", 31)]:
        write(f"{name}.txt", "line\n" * count)
    assert launch("--nproc-per-node=2", write("s.py", *code("data"))).ends_with(0).out.count("101 lines") == 2


@pytest.mark.slow
def test_the_script_that_ends_preloading_does(launch, write):
    job = launch(write("s.py", *code("warm-start"))).ends_with(0)
    assert "warm start stops before `import torch`: the leading imports end at s.py line 3" in job.err


@pytest.mark.parametrize(
    ("number", "example"), list(enumerate(["hf_trainer.py", "lightning_trainer.py", "accelerate_loop.py"]))
)
def test_the_frameworks_lines_are_those_of_the_examples_that_are_run(number, example):
    lines = iter((ROOT / "examples" / example).read_text().splitlines())
    assert [line for line in code("frameworks")[number].splitlines() if line and line not in lines] == []
