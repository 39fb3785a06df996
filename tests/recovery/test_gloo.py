import math
import os
import socket
import subprocess
import sys
import threading

import pytest

from reconvene.recovery import gloo
from tests.support import DEADLINE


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


@pytest.mark.releases
@pytest.mark.slow
def test_a_build_whose_peer_never_calls_gives_its_threads_and_sockets_up_after_a_cut(write, tmp_path):
    script = write(
        "build.py",
        """
        import datetime, os, threading, time, torch.distributed as dist
        from reconvene.recovery import gloo
        from reconvene.recovery.errors import Interrupted

        WEEK, os.environ["WORLD_SIZE"] = datetime.timedelta(days=7), "2"

        class View(dist.Store):
            "The store as one rank sees it. The peer gets no further than publishing its address."
            def __init__(self, store, is_peer):
                super().__init__()
                self.store, self.is_peer, self.has_read = store, is_peer, threading.Event()
            def set(self, key, value):
                self.store.set(key, value)
            def wait(self, keys, *timeout):
                self.has_read.set()
                threading.Event().wait() if self.is_peer else self.store.wait(keys, *timeout)
            def get(self, key):
                return self.store.get(key)

        def held():
            return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

        def is_left_waiting(rank):
            store, changed = dist.HashStore(), threading.Condition()
            peer, ours, sockets = View(store, True), View(store, False), gloo.GlooSockets(changed)
            build = lambda view, rank: dist.ProcessGroupGloo(view, rank, 2, timeout=WEEK)
            threading.Thread(target=build, args=(peer, 1 - rank), daemon=True).start()
            peer.has_read.wait()
            before = held()
            threading.Thread(target=lambda: (ours.has_read.wait(), time.sleep(0.2), sockets.cut())).start()
            try:
                sockets.build_gloo(lambda: build(ours, rank), WEEK)
            except Interrupted:
                while held() != before:
                    time.sleep(0.01)
                return True
            time.sleep(0.3)
            return False

        # Their addresses decide which of the two calls.
        assert any(is_left_waiting(number % 2) for number in range(40))
        os._exit(0)
        """,
    )
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, tmp_path / script], check=True, timeout=DEADLINE, env=environment)
