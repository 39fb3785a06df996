"""rc.launch from programs of their own: scripts, notebooks, and callers that fork or are interrupted."""

import signal
import subprocess
import sys

import pytest

from tests.support import until, without_waits

PYTHON = (sys.executable,)


@pytest.mark.slow
def test_a_script_needs_no_guard_and_no_torch_of_its_own(launch, write):
    job = launch(write("s.py", """
        import io, os, sys
        import reconvene as rc
        print("top")

        class Model:
            pass

        def save():
            import torch
            torch.save(Model(), io.BytesIO())
            return sys.argv[1], Model()

        assert [(word, type(model)) for word, model in rc.launch(save, nproc=2)] == [("word", Model)] * 2
        assert "torch" not in sys.modules
        if not os.fork():
            assert rc.launch(lambda: 1, nproc=1, init=False) == [1]
            sys.exit()
        assert os.wait()[1] == 0 and rc.launch(lambda: 2, nproc=2) == [2, 2]
        """), "word", launcher=(sys.executable, "-Werror", "-Xdev")).ends_with(0)  # fmt: skip
    assert (job.out, without_waits(job.err), job.processes()) == ("top\n", "", [])


@pytest.mark.slow
def test_a_caller_whose_openmp_threads_and_cuda_would_break_a_fork(launch, write):
    launch(write("s.py", """
        import torch
        import reconvene as rc

        def multiply():
            return (torch.ones(600, 600) @ torch.ones(600, 600))[0, 0].item()

        multiply()
        torch.cuda._initialized = True  # A fork of a process that has used CUDA refuses to use it.
        check = lambda: (multiply(), torch.cuda.is_initialized(), torch.cuda._is_in_bad_fork())
        assert rc.launch(check, nproc=2, env={"OMP_NUM_THREADS": "2"}) == [(600, False, False)] * 2
        torch.cuda._initialized = False
        """), launcher=PYTHON, env={"OMP_NUM_THREADS": "2"}).ends_with(0)  # fmt: skip


def test_a_notebooks_cell_has_its_output_and_its_source_in_a_traceback(launch, write):
    job = launch(write("kernel.py", """
        import asyncio, contextlib, io, linecache
        CELL = "def fail():\\n    print('é')\\n    return 1 / 0\\n"
        linecache.cache["<cell 1>"] = (len(CELL), None, CELL.splitlines(True), "<cell 1>")
        exec(compile(CELL, "<cell 1>", "exec"))

        async def kernel():
            import reconvene as rc
            with contextlib.redirect_stdout(io.StringIO()) as shown:
                try:
                    rc.launch(fail, nproc=1, init=False)
                finally:
                    assert shown.getvalue() == "é\\n"

        asyncio.run(kernel())
        """), launcher=PYTHON).ends_with(1)  # fmt: skip
    assert 'File "<cell 1>", line 3, in fail\n    return 1 / 0' in job.err
    assert job.err.endswith("ZeroDivisionError: division by zero\n")


@pytest.mark.slow
def test_a_scripts_cached_functions_and_spawned_loader_workers(launch, write):
    launch(write("s.py", """
        import functools, torch
        import reconvene as rc

        @functools.cache
        def factorial(number):
            return number * factorial(number - 1) if number else 1

        class Factorials(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return factorial(index)

        def load():
            loader = torch.utils.data.DataLoader(Factorials(), num_workers=1, multiprocessing_context="spawn")
            return [*map(int, loader)]

        if __name__ == "__main__":
            assert rc.launch(load, nproc=1) == [[1, 1, 2, 6]]
        """), launcher=PYTHON).ends_with(0)  # fmt: skip


def test_a_module_that_launches_as_it_is_imported_is_told_so(launch, write):
    write("eager.py", "import reconvene as rc\ndef work(): pass\nrc.launch(work, nproc=1, init=False)")
    job = launch(write("s.py", "import eager"), launcher=PYTHON).ends_with(1)
    assert "a new process is importing the module that launches it" in job.err


@pytest.mark.slow
@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_ends_the_ranks_and_the_caller_can_launch_again(launch, write, tmp_path, presses):
    job = launch(write("s.py", f"""
        import os, signal, time, psutil
        import reconvene as rc
        from reconvene.launching import group
        group.GRACE = 1000

        def work():
            def on_term(*_):
                print("told", flush=True)
                time.sleep({1000 * (presses - 1)})
                os._exit(0)
            signal.signal(signal.SIGTERM, on_term)
            print("ready", os.getpid(), flush=True)
            time.sleep(1000)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            rc.launch(work, nproc=2, init=False)
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        input()
        print(rc.launch(lambda: 1, nproc=2, init=False))
        """), launcher=PYTHON, stdin=subprocess.PIPE)  # fmt: skip
    pids = set(map(int, job.wait_for(r"ready (\d+)", 2)))
    job.signal(signal.SIGINT)
    job.wait_for("told", 2)
    if presses == 2:
        job.signal(signal.SIGINT)
    job.wait_for("interrupted")
    assert not pids & {process.pid for process in job.processes()}
    until(lambda: len(job.processes()) == 1, "the reaper to end")
    job.process.communicate(b"\n")
    assert job.ends_with(0).out.endswith("[1, 1]\n")
