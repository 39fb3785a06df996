import sys
import textwrap

import pytest

from tests.support import DEADLINE, SCRIPTS, until

PREAMBLE = """\
import os, signal, sys, time
import torch
import torch.distributed as dist
import reconvene as rc
import kit

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def once(name):
    '''True for the first process to ask.'''
    try:
        os.close(os.open(name, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True

def total(value, group=None):
    tensor = torch.tensor(value)
    dist.all_reduce(tensor, group=group)
    return tensor.item()

"""


@pytest.fixture
def script(write):
    return lambda text: write("train.py", PREAMBLE + textwrap.dedent(text))


@pytest.fixture
def run(launch, script):
    """Starts this script on one node."""

    def start(workers, *flags, text, **options):
        return launch(f"--nproc-per-node={workers}", "--max-backoff=0", *flags, script(text), **options)

    return start


@pytest.fixture
def assert_undisturbed(launch):
    """That regression.py ended on every rank as it does in a single process."""

    def check(*jobs):
        ends = [record for job in jobs for record in job.events("end")]
        (steps,) = {record["steps"] for record in ends}
        env = {"STEPS": str(steps), "OMP_NUM_THREADS": "1"}
        alone = launch(SCRIPTS / "regression.py", launcher=[sys.executable], env=env)
        until(lambda: not alone.running, alone.__str__, DEADLINE + steps / 10)  # A soak makes thousands.
        (expected,) = alone.ends_with(0).events("end")
        assert expected["steps"] == steps
        for record in ends:
            assert record["weights"] == pytest.approx(expected["weights"], rel=1e-9, abs=1e-9)

    return check
