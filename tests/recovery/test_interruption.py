import os
import signal
import threading
from unittest import mock

import pytest
import torch

from reconvene.recovery import interruption
from reconvene.recovery.errors import Interrupted
from reconvene.recovery.exit_handler import ExitHandler


@pytest.fixture
def blocked():
    """Returns an object whose `[]` is interrupted while it waits in C, as an operator on a stuck GPU is."""
    before = signal.getsignal(interruption.SIGNAL)
    interruption.install()
    lock = threading.Lock()
    lock.acquire()
    is_about_to_block = threading.Event()

    def abort():
        is_about_to_block.wait()
        with interruption.holding_main_thread() as interrupt:
            interrupt(Interrupted())
        lock.release()

    class Blocking:
        __getitem__ = lock.acquire

        def __init__(self):
            is_about_to_block.set()

    (thread := threading.Thread(target=abort)).start()
    yield Blocking
    thread.join()
    signal.signal(interruption.SIGNAL, before)


@pytest.mark.parametrize(
    "block", [torch.no_grad, lambda: torch.autocast("cpu"), threading.Condition, threading.Lock]
)
def test_an_interruption_lets_a_with_block_end_and_comes_before_the_next_call(blocked, block):
    used, context = [], block()

    def script():
        with context:
            result = blocked()[True]
        used.append(result)
        used.append(result)

    with pytest.raises(Interrupted):
        interruption.call(script)
    assert not used
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    assert "owner=0 " in repr(context) or "unlocked" in repr(context) or "torch" in repr(context)


def test_the_abort_at_an_exit_does_not_interrupt_that_exit(blocked, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    transports = mock.Mock(uses_nccl=False)
    runtime = mock.Mock(has_ended=True, transports=transports, abort=lambda: blocked()[True])
    interruption.call(ExitHandler(runtime).end_groups)
    transports.destroy_groups.assert_called_once()


def test_the_files_that_are_protected_exist():
    assert [path for path in interruption._PROTECTED if not os.path.exists(path)] == []
    assert "<frozen importlib._bootstrap>" in interruption._FRAGILE_FILES
