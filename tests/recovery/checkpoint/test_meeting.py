"""Savers talk through the folder, and stop waiting for one that has died."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from reconvene._compat import linux
from reconvene.recovery.checkpoint import lease, meeting
from reconvene.recovery.checkpoint.lease import Owner
from reconvene.recovery.checkpoint.meeting import Meeting
from reconvene.recovery.checkpoint.storage import Storage
from tests.support import DEADLINE, until


@pytest.fixture
def attend(monkeypatch, tmp_path):
    """Returns a context in which a saver is in a team that has so many members."""
    # They are threads here, and a turn that names one's own process is free.
    monkeypatch.setattr(linux, "process_identity", lambda _: f"elsewhere {threading.get_ident()} 0")

    @contextlib.contextmanager
    def in_team(offer, size):
        saver = Meeting(Storage.open(str(tmp_path)), 1, Owner("run", "job"), time.monotonic() + DEADLINE)
        with saver.offering(offer, lambda: None, only_helps=False):
            while not saver.is_invited():
                if saver.takes_turn():
                    until(lambda: len(saver.offers()) == size, "all offers")
                    saver.invite(saver.offers())
                    break
                saver.pause()
            yield saver

    return in_team


def test_one_leads_each_gets_its_own_answer_and_a_failure_reaches_all(attend, tmp_path):
    def fail():
        raise OSError(5, "the third has failed")

    def take_part(number):
        with attend(number, 3) as saver:
            answer = saver.consult(lambda: number, lambda numbers: [(each, sum(numbers)) for each in numbers])
            with pytest.raises(OSError, match="the third has failed"):
                saver.consult(fail if number == 2 else int, list)
            return saver.rank, answer

    with ThreadPoolExecutor(3) as pool:
        ranks, answers = zip(*pool.map(take_part, range(3)), strict=True)
    assert sorted(ranks) == [0, 1, 2] and answers == ((0, 3), (1, 3), (2, 3))
    assert not list(tmp_path.glob(f"{meeting.MESSAGES}/*"))


def test_the_offer_of_a_dead_saver_fails_one_try_and_is_removed(attend, monkeypatch, tmp_path):
    monkeypatch.setattr(meeting, "TERM", 0.2)
    monkeypatch.setattr(lease, "RENEW_EVERY", 0.05)
    with attend("dead", 1):
        (offer,) = tmp_path.glob(f"{meeting.MESSAGES}/*.offer")
        left_behind = offer.read_bytes()
    offer.write_bytes(left_behind)
    with attend("alive", 2) as saver, pytest.raises(OSError, match="has gone"):
        saver.first(int)
    with attend("alive", 1) as saver:
        assert saver.first(lambda: 7) == 7
