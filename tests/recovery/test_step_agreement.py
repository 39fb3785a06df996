"""Ranks agree on a commit while they train."""

import datetime
import threading

import pytest
import torch.distributed as dist

from reconvene._compat.torch import c10d
from reconvene.recovery.step_agreement import StepAgreement
from tests.support import until


@pytest.mark.distributed(world_size=2)
def test_a_rank_that_never_tells_its_count_is_waited_for_no_longer_than_the_timeout():
    store, released = c10d.default_store(), threading.Event()
    usual = store.timeout
    store.set_timeout(datetime.timedelta(seconds=1))
    is_silent = dist.get_rank() == 1
    agreement = StepAgreement("stop", lambda: released.wait() if is_silent else 0, threading.Condition())
    store.set_timeout(usual)
    if not is_silent:
        with pytest.raises(
            dist.DistNetworkError, match="waiting 1000ms for recv of the other ranks' commits"
        ):
            until(lambda: agreement.is_at(1, lambda: False), "the agreement to time out")
    dist.barrier()
    agreement.cancel()
    released.set()
