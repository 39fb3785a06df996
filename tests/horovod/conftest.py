import sys

import pytest

import reconvene.horovod.torch as hvd
from reconvene.testing import on_each_rank

HOROVODRUN = (sys.executable, "-m", "reconvene", "horovodrun")


@pytest.fixture
@on_each_rank
def started():
    hvd.init(process_sets="dynamic")


@pytest.fixture
def horovodrun(launch):
    return lambda *words, **options: launch(*words, launcher=HOROVODRUN, **options)
