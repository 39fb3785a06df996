"""What pytest shows of tests that do not pass, and how the plugin gets on with the rest of a run."""

import json
import os
import re
import signal
import sys

import psutil
import pytest

from tests.support import until

PATIENT = "from reconvene.launching import group\ngroup.AFTERMATH = 300\n"


@pytest.mark.slow
def test_failures_name_the_rank_and_the_cause(suite, write, run_pytest):
    write(
        "conftest.py",
        PATIENT + "def pytest_assertrepr_compare(left):\n    return left == 'odd' and ['said by a hook']",
    )
    suite("""
        pytestmark = pytest.mark.distributed(3)

        def check(values):
            assert values == {"a": 1, "b": 2}

        def test_assert(rank):
            print("out of", rank)
            os.write(2, b"err of %d \\xff" % rank)
            check({"a": 1, "b": 2 + (rank == 2)})
            barrier()

        def test_hook():
            assert "odd" == "even"

        def test_unpicklable_operand():
            assert threading.Lock() == 5

        def test_unpicklable_error(rank):
            if rank == 1:
                raise OSError("held", threading.Lock())
            barrier()

        def test_exit(rank):
            os._exit(0) if rank == 1 else barrier()

        def test_segfault(rank):
            signal.raise_signal(signal.SIGSEGV) if rank == 1 else barrier()

        @pytest.mark.distributed(timeout=3)
        def test_hang(rank):
            time.sleep(1000) if rank == 1 else barrier()

        @pytest.fixture
        @on_each_rank
        def untidy(rank):
            yield
            assert rank != 2

        def test_teardown(untidy):
            pass

        def test_after_all_that():
            barrier()
        """)
    run = run_pytest().ends_with(1)
    assert [name for name, outcome in run.outcomes.items() if outcome != "failure"] == ["test_after_all_that"]
    assert run["test_assert"].startswith("rank 2: AssertionError: assert {'a': 1, 'b': 3}")
    assert ">       assert values ==" in run["test_assert"] and "{'b': 3} != {'b': 2}" in run["test_assert"]
    assert "As a consequence:\n  ranks 0, 1 lost a peer, and raised RuntimeError" in run["test_assert"]
    assert "reconvene/" not in run["test_assert"]
    for rank in range(3):
        assert re.search(f"Captured stdout of rank {rank} call -+\nout of {rank}\n-", run.out)
        assert re.search(f"Captured stderr of rank {rank} call -+\nerr of {rank} �\n", run.out)
    assert "assert said by a hook" in run["test_hook"]
    assert re.search("assert <unlocked _thread.lock .*> == 5", run["test_unpicklable_operand"])
    assert run["test_unpicklable_error"].startswith("rank 1: OSError")
    assert run["test_exit"].startswith("rank 1 of 3 exited with code 0")
    assert re.match(
        r"(?s)rank 1 of 3 was killed by SIGSEGV.*raise_signal.*ranks 0, 2 lost", run["test_segfault"]
    )
    assert re.match(
        r"(?s)timed out after 3 s.*ranks 0, 2 stood.*rank 1 stood.*sleep\(1000\)", run["test_hang"]
    )
    assert re.search("rank 2 of 3 raised AssertionError.*, during teardown", run["test_teardown"])


@pytest.mark.slow
def test_skips_expected_failures_and_warnings(suite, run_pytest):
    suite("""
        import unittest
        pytestmark = pytest.mark.distributed(2)

        def test_one_rank_skips(rank):
            pytest.skip("not on 1") if rank else barrier()

        def test_a_failure_beats_a_skip(rank):
            pytest.skip("no") if rank else (time.sleep(2), pytest.fail("bad"))

        def test_so_does_an_abort(rank):
            pytest.skip("no") if rank else os.abort()

        @pytest.mark.filterwarnings("error")
        def test_a_thread_raises():
            (thread := threading.Thread(target=lambda: 1 / 0)).start()
            thread.join()

        def test_xfail_call():
            pytest.xfail("known")

        @pytest.mark.xfail(raises=KeyError, strict=True)
        @pytest.mark.parametrize("error", [KeyError, ValueError])
        def test_xfail_mark(error):
            raise error

        @pytest.mark.skipif(True, reason="never")
        def test_skip_mark():
            os.abort()

        @pytest.mark.distributed(99, backend="nccl")
        def test_too_few_gpus():
            pass

        def test_warns():
            warnings.warn("old", DeprecationWarning)

        @pytest.mark.filterwarnings("error")
        def test_returns():
            return False

        class TestOld(unittest.TestCase):
            def test_unittest_fails(self):
                self.assertEqual(os.environ["RANK"], "0")

            def test_unittest_cleans_up(self):
                self.addCleanup(self.fail)

            def test_unittest_skips(self):
                self.skipTest("old")
        """)
    run = run_pytest("-rs").ends_with(1)
    assert run.outcomes == {
        "test_one_rank_skips": "pytest.skip",
        "test_a_failure_beats_a_skip": "failure",
        "test_so_does_an_abort": "failure",
        "test_a_thread_raises": "failure",
        "test_unittest_cleans_up": "failure",
        "test_xfail_call": "pytest.xfail",
        "test_xfail_mark[KeyError]": "pytest.xfail",
        "test_xfail_mark[ValueError]": "failure",
        "test_skip_mark": "pytest.skip",
        "test_too_few_gpus": "pytest.skip",
        "test_warns": "passed",
        "test_returns": "failure",
        "test_unittest_fails": "failure",
        "test_unittest_skips": "pytest.skip",
    }
    assert re.search(r"test_it.py:\d+: not on 1", run.out) and "NCCL needs 99 GPUs" in run.out
    assert run.out.count("DeprecationWarning: old") == 1 and ", 1 warning in" in run.out
    assert run["test_unittest_fails"].startswith("rank 1: AssertionError: '1' != '0'")


@pytest.mark.slow
def test_what_cannot_reach_the_ranks_is_named(suite, run_pytest):
    suite("""
        two = pytest.mark.distributed(2)

        @pytest.fixture
        def lock():
            return threading.Lock()

        @pytest.fixture
        def patcher(monkeypatch):
            monkeypatch.setattr(os, "mutex", threading.Lock(), raising=False)

        @pytest.fixture
        def early(rank):
            return f"{rank}"

        @pytest.fixture(scope="module")
        @on_each_rank
        def wide(): ...

        @two
        def test_value(tmp_path, lock): ...
        @two
        def test_patch(patcher): ...
        @two
        def test_request(request): ...
        @two
        def test_early(early): ...
        @two
        def test_wide(wide): ...
        @two
        class TestSelf:
            def setup_method(self):
                self.lock = threading.Lock()
            def test_attribute(self): ...

        @two
        @pytest.mark.usefixtures("lock")
        def test_one_that_stays_behind_is_no_matter(): ...

        def test_unmarked(rank): ...
        @pytest.mark.distributed(timeout=1)
        def test_bare(): ...
        @pytest.mark.distributed(wordl_size=2)
        def test_typo(): ...
        @pytest.mark.distributed("2")
        def test_text(): ...
        """)
    run = run_pytest().ends_with(1)
    for name, words in {
        "test_value": "the fixture 'lock' cannot reach the ranks: TypeError: cannot pickle",
        "test_patch": "the patch of 'mutex' by the fixture 'patcher' cannot reach",
        "test_request": "the fixture 'request' cannot reach",
        "test_early": "the fixture 'early' uses 'rank', which only the ranks have",
        "test_wide": "'wide' cannot have module scope",
        "test_attribute": "self.lock cannot reach",
        "test_unmarked": "are for a test that has this marker",
        "test_bare": "it needs a world_size",
        "test_typo": "it takes no wordl_size",
        "test_text": "1 or more, not '2'",
    }.items():
        assert words in run[name]
    assert run.outcomes["test_one_that_stays_behind_is_no_matter"] == "passed"


def test_a_suite_that_does_not_use_it_imports_next_to_nothing_and_keeps_its_own_names(write, run_pytest):
    write("pytest.ini", "[pytest]\nmarkers = distributed: needs a cluster")
    write("test_it.py", """
        import os, sys, pytest

        @pytest.fixture
        def rank():
            return "own"

        @pytest.mark.distributed
        def test_it(rank):
            assert rank == "own" and "RANK" not in os.environ
            assert not {"torch", "cloudpickle", "msgspec", "reconvene.launching.group"} & sys.modules.keys()
            assert not {"reconvene._compat.pytest", "reconvene._compat.mock"} & sys.modules.keys()
            assert "reconvene.testing.plugin" in sys.modules
        """)  # fmt: skip
    flags = ("--disable-plugin-autoload", "-p", "reconvene", "-Werror")
    assert run_pytest(*flags).ends_with(0).outcomes == {"test_it": "passed"}


@pytest.mark.parametrize("mode", ["prepend", "importlib"])
@pytest.mark.slow
def test_modules_of_one_name_in_several_folders_under_xdist(suite, write, run_pytest, mode):
    for folder in "ab":
        write(f"tests/{folder}/conftest.py", f"""
            import pytest
            from reconvene.testing import on_each_rank

            @pytest.fixture
            @on_each_rank
            def folder():
                return {folder!r}
            """)  # fmt: skip
        suite(f"""
            @pytest.mark.distributed([1, 2])
            def test_{folder}(folder, rank):
                assert [folder, rank] == [{folder!r}, 0]
            """, f"tests/{folder}/test_{folder if mode == 'prepend' else ''}.py")  # fmt: skip
    run = run_pytest("-n2", f"--import-mode={mode}").ends_with(1)
    for folder in "ab":
        assert run.outcomes[f"test_{folder}[world_size=1]"] == "passed"
        assert "At index 1 diff: 1 != 0" in run[f"test_{folder}[world_size=2]"]
        assert "rank 1 of 2 raised" in run[f"test_{folder}[world_size=2]"]


@pytest.mark.parametrize("way", ["pytest-cov", "xdist", "coverage"])
@pytest.mark.slow
def test_coverage_counts_what_only_ranks_run(suite, write, run_pytest, launch, tmp_path, way):
    write(
        "lib/code_of.py",
        "def pick(rank):\n    if rank:\n        return 1\n    return 0\n\ndef idle():\n    pass\n",
    )
    suite("""
        @pytest.mark.distributed(2)
        def test_it(rank, monkeypatch, tmp_path):
            from lib.code_of import pick
            assert pick(rank) == rank
        """)
    if way == "coverage":
        run_pytest(python=("-m", "coverage", "run", "--source=lib")).ends_with(0)
    else:
        run_pytest("--cov=lib", "--cov-branch", "-n1" if way == "xdist" else "-n0").ends_with(0)
    launch("json", launcher=(sys.executable, "-m", "coverage")).ends_with(0)
    ((name, measured),) = json.loads((tmp_path / "coverage.json").read_text())["files"].items()
    assert (name, measured["missing_lines"], measured.get("missing_branches", [])) == (
        "lib/code_of.py",
        [7],
        [],
    )


@pytest.mark.slow
def test_a_formation_that_was_tried_again_is_in_the_summary_and_the_body_runs_once(suite, run_pytest):
    suite("""
        if os.environ.get("RANK") == "1" and not os.path.exists("spoiled"):
            import torch.distributed
            open("spoiled", "w").close()
            torch.distributed.init_process_group = lambda *_, **__: os.abort()

        @pytest.mark.distributed(2)
        def test_it(rank):
            print("body")
        """)
    out = run_pytest("-s", "-Werror").ends_with(0).out
    assert sorted(re.findall(r"\[rank\d\]:body", out)) == ["[rank0]:body", "[rank1]:body"]
    assert (
        "test_it.py::test_it: the group did not form in try 1 of 3: rank 1 of 2 was killed by SIGABRT" in out
    )


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_nothing_is_left_when_the_run_is_interrupted(suite, run_pytest, tmp_path, signum):
    suite("""
        import subprocess

        @pytest.mark.distributed(2)
        def test_it(rank):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            subprocess.Popen(["sleep", "1000"], start_new_session=True)
            barrier()
            open("ready", "w").close()
            time.sleep(1000)
        """)
    run = run_pytest()
    until((tmp_path / "ready").exists, "the test's body")
    started = psutil.Process(run.job.pid).children(recursive=True)
    run.job.signal(signum)
    assert run.job.wait() == (2 if signum == signal.SIGINT else -signum)
    if signum == signal.SIGKILL:
        until(lambda: not run.job.processes(), "its processes to end")
    assert len(started) >= 8 and not run.job.processes()
    assert not [name for name in os.listdir(tmp_path / "t") if "torchinductor" not in name]
