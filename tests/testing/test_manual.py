import re
import sys

from tests.support import ROOT, without_waits


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_manuals_tests_pass(write, run_pytest):
    (readmes,) = examples("README.md")
    write("test_it.py", "\n".join([*examples("docs/testing.md"), readmes.replace("test_sum", "test_readme")]))
    assert list(run_pytest("-Werror").ends_with(0).outcomes.values()) == ["passed"] * 6


def test_the_manuals_launches_run(write, launch):
    job = launch(write("s.py", "\n".join(examples("docs/launch.md"))), launcher=[sys.executable]).ends_with(0)
    assert job.out == f"[{', '.join(['tensor([60])'] * 4)}]\n{{0: 'rank 0', 1: 'rank 1'}}\n"
    assert without_waits(job.err) == ""
