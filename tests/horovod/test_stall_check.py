import sys

import pytest

from reconvene.horovod.core import stall_check
from reconvene.horovod.core.stall_check import StallCheck


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, StallCheck(60)),
        ({"CHECK_TIME_SECONDS": "2", "SHUTDOWN_TIME_SECONDS": "5"}, StallCheck(2, 5)),
        ({"CHECK_TIME_SECONDS": "0", "SHUTDOWN_TIME_SECONDS": "0", "CHECK_DISABLE": "0"}, StallCheck(1)),
        ({"SHUTDOWN_TIME_SECONDS": "5"}, StallCheck(60)),
        ({"CHECK_DISABLE": "true", "SHUTDOWN_TIME_SECONDS": "90"}, StallCheck()),
    ],
)
def test_the_variables_mean_what_they_mean_to_horovod(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"HOROVOD_STALL_{name}", value)
    assert stall_check.from_environment() == expected


@pytest.mark.parametrize("text", ["1m", "nan", "-1"])
def test_a_variable_that_is_no_number_of_seconds_is_named(monkeypatch, text):
    monkeypatch.setenv("HOROVOD_STALL_CHECK_TIME_SECONDS", text)
    with pytest.raises(ValueError, match=f"HOROVOD_STALL_CHECK_TIME_SECONDS='{text}': expected a number"):
        stall_check.from_environment()


@pytest.mark.slow
def test_an_elastic_job_names_the_late_rank_and_loses_no_worker(horovodrun, write, tmp_path):
    script = write("train.py", """
        import kit, torch, horovod.torch as hvd
        from reconvene.horovod.core import stall_check, world
        kit.record(event="start")
        hvd.init()

        @hvd.elastic.run
        def train(state):
            if hvd.rank() == 1:
                kit.wait_for("go")
            elif not resets:
                world.current_world().engine(None, "")._stall_check = stall_check.StallCheck(0.2, 0.2)
            kit.record(event="end", sum=hvd.allreduce(torch.ones(1), op=hvd.Sum).item())

        state, resets = hvd.elastic.TorchState(), []
        state.register_reset_callbacks([lambda: resets.append(True)])
        train(state)
        """)  # fmt: skip
    job = horovodrun("-np", "2", "--min-np", "2", sys.executable, script)
    job.wait_for(r"rank 1 \(.*\) did not come")
    (tmp_path / "go").touch()
    out = job.ends_with(0).out
    assert (out.count('"start"'), out.count('"sum": 2')) == (2, 2), job
