"""How all ranks come to act at one commit, although committing waits for no one.

A thread on each rank publishes how many commits that rank has made, and the rank does not pass its next
commit until all have published. They agree on the commit after the highest count. The threads need
nothing from the training, so ranks that are blocked in a collective cannot hold the agreement up.
"""

import threading
from collections.abc import Callable

import torch.distributed as dist

from reconvene._compat.torch import c10d

# The store is polled, as a wait in it could not be cancelled, and would hold up the training's own use of it.
FIRST_PAUSE = 0.001
LONGEST_PAUSE = 0.05


class StepAgreement:
    """One agreement on a commit, among the default group's ranks or in a process that has no group."""

    def __init__(
        self, name: str, commits: Callable[[], int], changed: threading.Condition, *, after: float = 0.0
    ) -> None:
        """Starts to agree `after` some seconds. All ranks give one name, and `changed` guards `commits`."""
        store: dist.Store = dist.HashStore()
        self._size, self._timeout = 1, dist.default_pg_timeout
        if dist.is_initialized():
            store, self._size = c10d.default_store(), dist.get_world_size()
            self._timeout = store.timeout  # type: ignore[attr-defined]
        self._store = dist.PrefixStore(f"reconvene/{name}", store)
        self._commits = commits
        self._changed = changed
        self._cancelled = threading.Event()
        self._counted: int | None = None
        self._commit: int | None = None
        self._error: Exception | None = None
        threading.Thread(target=self._agree, args=[after], name="reconvene-agreement", daemon=True).start()

    def is_at(self, commit: int, has_ended: Callable[[], bool]) -> bool:
        """Tells whether this commit is the agreed one. It waits only if that may be so."""
        with self._changed:
            if self._counted is not None and commit > self._counted:
                # A rank's thread cannot answer while that rank is frozen, or holds the GIL in native code.
                timeout = self._timeout.total_seconds()
                if not self._changed.wait_for(lambda: self._commit or self._error or has_ended(), timeout):
                    waited = f"Timed out waiting {1000 * timeout:.0f}ms for recv of the other ranks' commits"
                    raise dist.DistNetworkError(waited)
            if self._error:
                raise self._error
            return commit == self._commit

    def cancel(self) -> None:
        """Ends this rank's thread, without waiting for it."""
        self._cancelled.set()

    def _agree(self, delay: float) -> None:
        try:
            # No rank counts until all timers have fired, or one whose clock is ahead would stop training.
            if self._cancelled.wait(delay) or not self._barrier("came"):
                return
            with self._changed:
                self._counted = self._commits()
            self._store.append("counts", f"{self._counted} ")  # type: ignore[attr-defined]
            if self._barrier("counted"):
                self._commit = max(map(int, self._store.get("counts").split())) + 1
        except RuntimeError as error:
            self._error = error
        with self._changed:
            self._changed.notify_all()

    def _barrier(self, key: str) -> bool:
        """Waits until every rank has come here. Returns false if the agreement is cancelled first."""
        count, pause = self._store.add(key, 1), FIRST_PAUSE
        while count < self._size:
            if self._cancelled.wait(pause):
                return False
            count, pause = self._store.add(key, 0), min(2 * pause, LONGEST_PAUSE)
        return True
