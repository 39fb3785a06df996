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
        ({"CHECK_DISABLE": "1", "SHUTDOWN_TIME_SECONDS": "90"}, StallCheck()),
    ],
)
def test_the_variables_mean_what_they_mean_to_horovod(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"HOROVOD_STALL_{name}", value)
    assert stall_check.from_environment() == expected


def test_a_variable_that_is_no_number_is_named(monkeypatch):
    monkeypatch.setenv("HOROVOD_STALL_CHECK_TIME_SECONDS", "1m")
    with pytest.raises(ValueError, match="HOROVOD_STALL_CHECK_TIME_SECONDS='1m': expected a number"):
        stall_check.from_environment()
