"""Every block of Python in the manual."""

import contextlib
import re
import sys
import textwrap

import pytest

from tests.support import ROOT, without_waits
from tests.support.manual import PAGES, blocks, tutorial_scripts
from tests.support.object_stores import S3

PYTHON = [sys.executable]


def code(page):
    return blocks(page if page in PAGES else f"docs/{page}.md", "python")


def test_no_block_is_left_out():
    counts = {page.removeprefix("docs/"): len(code(page)) for page in PAGES if code(page)}
    assert counts == {
        "guides/accelerate.md": 1,
        "guides/horovod.md": 1,  # In horovod/test_horovodrun.py.
        "guides/lightning.md": 1,
        "guides/python.md": 6,
        "guides/recipes.md": 5,  # In test_recipes.py and test_trackers.py.
        "guides/sharded.md": 1,
        "guides/spot.md": 1,
        "guides/testing.md": 3,
        "guides/trainer.md": 1,
        "reference/checkpoints.md": 2,
        "reference/recovery.md": 1,
        "reference/warm-start.md": 1,
        "tutorial.md": 1,  # In test_tutorial.py.
    }


@pytest.mark.slow
def test_the_tests_pass(write, launch):
    tests = [*code("guides/testing"), code("guides/python")[4].replace("test_sum", "test_dask")]
    job = launch("-m", "pytest", "-Werror", write("test_it.py", "\n".join(tests)), launcher=PYTHON)
    assert "= 6 passed in" in job.ends_with(0).out


@pytest.mark.slow
def test_the_launches_run(write, launch):
    job = launch(write("s.py", "\n".join(code("guides/python")[:2])), launcher=PYTHON).ends_with(0)
    assert job.out == f"[{', '.join(['tensor([60])'] * 4)}]\n{{0: 'rank 0', 1: 'rank 1'}}\n"
    assert without_waits(job.err) == ""


@pytest.mark.slow
def test_the_dask_scripts_run(launch, write):
    job, local, _, group = code("guides/python")[2:]
    assert launch("--nproc-per-node=3", write("job.py", job)).ends_with(0).out == "285\n"
    assert launch(write("s.py", f"{local}\n{group}"), launcher=PYTHON).ends_with(0).out == "6\n[4, 4, 4, 4]\n"


@pytest.mark.slow
def test_the_tutorials_script_runs_with_the_references_checkpoints_and_process_sets(launch, write, tmp_path):
    before, inside = code("reference/recovery")[0].split("# Inside the elastic function:\n")
    additions = "\n".join(
        [
            "critic_model, tensor = torch.nn.Linear(1, 1), torch.ones(1)",
            before,
            *code("reference/checkpoints"),
        ]
    )
    script = tutorial_scripts()[1].replace("time.sleep(0.25)", "")
    script = script.replace("@rc.elastic\n", f"{additions}\n@rc.elastic\n")
    script = script.replace("    while loader", f"{textwrap.indent(inside, '    ')}    while loader")
    script += "print('sum', tensor.item())"
    out = launch("--nproc-per-node=3", write("train.py", script)).ends_with(0).out
    assert [out.count(text) for text in ("epoch 5", "sum 2.0", "sum 1.0")] == [1, 2, 1]
    assert [path.name for path in tmp_path.glob("checkpoints/commit-*")] == ["commit-000000080"]


@pytest.mark.slow
def test_the_sharded_script_survives_a_kill_and_saves_to_object_storage(launch, write, network, tmp_path):
    for name, count in [("a", 300), ("b", 0), ("c", 212)]:
        write(f"{name}.txt", "some text\n" * count)  # 2,560 samples make 10 steps.
    (script,), (saving,) = code("guides/sharded"), code("guides/spot")
    script = script.replace("@rc.elastic\n", f"{saving.replace('my-bucket', 'bucket')}\n@rc.elastic\n")
    kill = "if (state.step, dist.get_rank(), rc.generation()) == (5, 1, 1): __import__('os').abort()"
    script = script.replace("state.commit()\n", f"state.commit()\n            {kill}\n")
    with contextlib.closing(S3(network.host("A"), tmp_path / "s3")) as s3:
        job = launch("--nproc-per-node=2", "--max-restarts=1", write("s.py", script), on=s3.host, env=s3.env)
        first, second = map(float, re.findall(r"step [12]0: loss (.*)", job.ends_with(0).out))
        assert second < first and "1 of 1" in job.err and "Warning" not in job.err
        assert "commit-000000020" in s3.directories("bucket/run7")


@pytest.mark.slow
def test_the_script_that_ends_preloading_does(launch, write):
    job = launch(write("s.py", *code("reference/warm-start"))).ends_with(0)
    assert "warm start stops before `import torch`: the leading imports end at s.py line 3" in job.err


@pytest.mark.parametrize(
    ("guide", "example"),
    [
        ("trainer", "hf_trainer.py"),
        ("lightning", "lightning_trainer.py"),
        ("accelerate", "accelerate_loop.py"),
    ],
)
def test_the_frameworks_lines_are_those_of_the_examples_that_are_run(guide, example):
    lines = iter((ROOT / "examples" / example).read_text().splitlines())
    assert [line for line in code(f"guides/{guide}")[0].splitlines() if line and line not in lines] == []
