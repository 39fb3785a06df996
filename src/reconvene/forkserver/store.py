"""The process that serves one generation's TCPStore, on the socket that the agent has bound."""

import datetime
import gc
import importlib
import os
import select
import signal
import socket
import struct
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from reconvene import log
from reconvene._compat import glibc
from reconvene._compat.linux import PR_SET_NAME, prctl
from reconvene._compat.torch import releases
from reconvene.console import STDERR
from reconvene.forkserver.parent import HANDED_OVER

# Loopback, and in no one's hosts file.
NAMELESS_ADDRESS = "127.254.254.254"
LOOKUP_THREAD = "reconvene-dns"
# For SO_LINGER: close with a reset.
NO_LINGER = struct.pack("ii", 1, 0)


def serve(listener: int) -> NoReturn:
    """Serves a store until this process is killed."""
    try:
        prctl(PR_SET_NAME, b"reconvene-store")
        with socket.socket(fileno=os.dup(listener)) as bound:
            host, port = bound.getsockname()[:2]
        _store = _store_class()(
            "127.0.0.1" if host in ("::", "0.0.0.0") else host,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener,
            use_libuv=releases.libuv_takes_a_listener(),
        )
        while True:
            signal.pause()
    except BaseException as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def stop_reverse_lookups(store_class: Callable[..., object]) -> None:
    """Spares this process and its forks a wait for DNS each time they connect to a store.

    torch looks up the name of every store address, only for its logs, until one lookup fails.
    Where the resolver drops packets that takes ten seconds or more. So we let one fail at once, in
    a thread whose resolver makes no attempts, with a store that lives for a millisecond.
    """
    thread = threading.Thread(target=_fail_one_lookup, args=[store_class], name=LOOKUP_THREAD)
    thread.start()
    thread.join()


def _fail_one_lookup(store_class: Callable[..., object]) -> None:
    prctl(PR_SET_NAME, LOOKUP_THREAD.encode())
    if not glibc.disable_dns_in_this_thread(otherwise="connecting to the store may wait for DNS"):
        return
    stderr = os.dup(STDERR)
    with log.suppress(AttributeError, OSError, RuntimeError, TypeError), open(os.devnull, "wb") as nowhere:
        try:
            os.dup2(nowhere.fileno(), STDERR)  # torch warns of the failure.
            listener = socket.create_server((NAMELESS_ADDRESS, 0))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, NO_LINGER)
            # Without libuv, nothing of this store outlasts it.
            store_class(
                *listener.getsockname(),
                is_master=True,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
                use_libuv=False,
                timeout=datetime.timedelta(seconds=2),
            )
        finally:
            os.dup2(stderr, STDERR)
    os.close(stderr)


def _store_class() -> Any:
    return importlib.import_module("torch.distributed").TCPStore


def main(on_demand: bool) -> NoReturn:
    """Serves a store that no fork server could fork. On demand, torch is imported for the first caller."""
    gc.disable()
    if on_demand:
        select.select([HANDED_OVER], [], [])  # No deadline: there may never be one.
    stop_reverse_lookups(_store_class())
    serve(HANDED_OVER)
