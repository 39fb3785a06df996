"""The private name with which `multiprocessing` marks a process that it is still starting."""

import sys

from reconvene._compat import available


def is_importing_main() -> bool:
    """Tells whether this process was spawned, and is still importing its parent's script."""
    # Only a spawned process has this module loaded that early. The mark itself is there only meanwhile.
    if not (spawn := sys.modules.get("multiprocessing.spawn")):
        return False
    loss = "a spawned process that launches a group as it starts is not refused"
    is_known = available(spawn, "_check_not_importing_main", otherwise=loss)
    return is_known and getattr(sys.modules["multiprocessing"].current_process(), "_inheriting", False)
