"""Lets a worker without an agent ask all others to save their last commit together with it.

They are usually blocked in a collective, and would hear of its failure only once its own values are gone.
"""

import threading
from collections.abc import Callable

import torch.distributed as dist

from reconvene import log
from reconvene._compat.torch import c10d
from reconvene.worker import threads

# The store is polled, as a wait in it would hold up the training's own use of it. A larger job polls slower.
LOOK_EVERY = 0.1
LOOKS_PER_SECOND = 1000
CLOSE_DEADLINE = 1.0


class SaveRequests:
    """Sends or receives one request. Only its own thread uses the store, whose host may be gone."""

    def __init__(self, name: str, on_request: Callable[[], None]) -> None:
        """Starts to listen. All ranks give one name."""
        self._store = c10d.default_store()
        self._key = f"reconvene/last save/{name}"
        self._pause = max(LOOK_EVERY, dist.get_world_size() / LOOKS_PER_SECOND)
        self._on_request = on_request
        self._is_over = threading.Event()
        self._is_sending = False
        self._thread = threads.start_thread("reconvene-last-save", self._listen)

    def send(self) -> None:
        """Asks the other ranks to save, and does not wait for that."""
        self._is_sending = True
        self._is_over.set()

    def close(self) -> None:
        """Stops listening. A thread that is still inside torch as Python exits would abort the process."""
        self._is_over.set()
        self._thread.join(CLOSE_DEADLINE)

    def _listen(self) -> None:
        with log.suppress(RuntimeError):
            while not self._is_over.wait(self._pause):
                if self._store.add(self._key, 0):
                    self._on_request()
                    return
            if self._is_sending:
                self._store.add(self._key, 1)
