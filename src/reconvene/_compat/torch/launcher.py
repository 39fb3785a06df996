"""The private names of torch that launching from Python relies on. Nothing here imports torch."""

import collections
import sys
from collections.abc import Iterator
from typing import Any

from reconvene._compat import available, require


def log_routing(logs_specs: Any) -> tuple[Any, Any, Any]:
    """Returns the `redirects`, `tee` and `local_ranks_filter` that one of torch's `LogsSpecs` was given."""
    require(logs_specs, "_redirects", "_tee", "_local_ranks_filter", feature="LaunchConfig.logs_specs")
    return logs_specs._redirects, logs_specs._tee, logs_specs._local_ranks_filter


def storage_classes() -> tuple[type, ...]:
    """Returns the classes of the storages that a pickled tensor holds, if torch is loaded."""
    torch = sys.modules.get("torch")
    if not (torch and available(torch, "UntypedStorage", otherwise="views of one tensor are sent as copies")):
        return ()
    return torch.UntypedStorage, getattr(torch, "TypedStorage", torch.UntypedStorage)  # That is deprecated.


def keep_formations_apart() -> None:
    """Gives each later default group its own prefix in the store, where it would find the old addresses."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    loss = "a function that destroys its group may fail to form another"
    if not (c10d and available(c10d, "rendezvous", "PrefixStore", otherwise=loss)):
        return
    rendezvous = c10d.rendezvous
    formations: collections.Counter[tuple[str, int]] = collections.Counter()

    def with_a_prefix(url: str, *arguments: Any, **keywords: Any) -> Iterator[tuple[Any, int, int]]:
        for store, rank, size in rendezvous(url, *arguments, **keywords):
            formations[url, size] += 1
            # Not the first, which a node without torch loaded this early must be able to join.
            count = formations[url, size] - 1
            yield c10d.PrefixStore(f"{size}/{count}", store) if count else store, rank, size

    vars(c10d)["rendezvous"] = with_a_prefix
