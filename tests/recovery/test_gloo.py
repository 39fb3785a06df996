import math
import os
import socket
import threading

import pytest

from reconvene.recovery import gloo


def test_a_message_that_no_one_will_read_does_not_hold_a_cut_up(monkeypatch):
    monkeypatch.setattr(gloo, "LONGEST_TRANSFER", math.inf)
    generation = gloo.GlooSockets(threading.Condition())
    with socket.create_server(("127.0.0.1", 0)) as server:
        ours = generation._build(lambda: socket.create_connection(server.getsockname()), lambda *_: True)
        with ours, server.accept()[0] as peer:
            peer.sendall(b"unread")
            ours.recv(1, socket.MSG_PEEK)
            generation.cut()
            assert [ours.recv(99), ours.recv(99)] == [b"unread", b""]
    generation.release()


@pytest.mark.slow
def test_only_gloos_threads_stop_preempting_and_a_chosen_policy_stays(run):
    job = run(2, text="""
        os.sched_setscheduler(0, [os.SCHED_OTHER, os.SCHED_IDLE][kit.rank()], os.sched_param(0))
        rc.init()
        total(1)
        names = {int(t): open(f"/proc/self/task/{t}/comm").read() for t in os.listdir("/proc/self/task")}
        gloos = {os.sched_getscheduler(thread) for thread, name in names.items() if "gloo" in name}
        kit.record(gloos=list(gloos), main=os.sched_getscheduler(0))
        """).ends_with(0)  # fmt: skip
    policies = [(record["gloos"], record["main"]) for record in job.by_rank()]
    assert policies == [([os.SCHED_BATCH], os.SCHED_OTHER), ([os.SCHED_IDLE], os.SCHED_IDLE)]
