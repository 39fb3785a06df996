"""How all ranks come to act at one commit, although committing waits for no one.

A thread on each rank publishes how many commits that rank has made, and the rank does not pass its next
commit until all have published. The meeting is at the commit after the highest count. The threads need
nothing from the training, so ranks that are blocked in a collective cannot keep it from being fixed.
"""

import threading
from collections.abc import Callable

import torch.distributed as dist

# A wait in the store could not be called off, and would hold up the training's own use of it.
FIRST_PAUSE = 0.001
LONGEST_PAUSE = 0.05


class StepAgreement:
    def __init__(
        self,
        store: dist.Store,
        size: int,
        commits: Callable[[], int],
        changed: threading.Condition,
        *,
        after: float = 0.0,
    ) -> None:
        """`changed` guards the count of commits."""
        self._store = store
        self._size = size
        self._commits = commits
        self._changed = changed
        self._called_off = threading.Event()
        self._counted: int | None = None
        self._commit: int | None = None
        self._error: Exception | None = None
        threading.Thread(target=self._arrange, args=[after], name="reconvene-meeting", daemon=True).start()

    def is_at(self, commit: int, has_ended: Callable[[], bool]) -> bool:
        with self._changed:
            if self._counted is not None and commit > self._counted:
                # Only until the other ranks' threads have answered, or the generation ends.
                self._changed.wait_for(lambda: self._commit or self._error or has_ended())
            if self._error:
                raise self._error
            return commit == self._commit

    def call_off(self) -> None:
        self._called_off.set()

    def _arrange(self, delay: float) -> None:
        try:
            # All come first, so that a rank whose clock is ahead does not hold its training meanwhile.
            if self._called_off.wait(delay) or not self._await_all("came"):
                return
            with self._changed:
                self._counted = self._commits()
            self._store.append("counts", f"{self._counted} ")  # type: ignore[attr-defined]
            if self._await_all("counted"):
                self._commit = max(map(int, self._store.get("counts").split())) + 1
        except RuntimeError as error:
            self._error = error
        with self._changed:
            self._changed.notify_all()

    def _await_all(self, key: str) -> bool:
        count, pause = self._store.add(key, 1), FIRST_PAUSE
        while count < self._size:
            if self._called_off.wait(pause):
                return False
            count, pause = self._store.add(key, 0), min(2 * pause, LONGEST_PAUSE)
        return True
