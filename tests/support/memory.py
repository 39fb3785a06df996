"""A control group with a memory limit, below our own."""

import contextlib
import uuid

from reconvene._compat import cgroups
from tests.support import unavailable, until


@contextlib.contextmanager
def limited_to(mebibytes):
    """Yields the prefix for a command that is to run in it."""
    for parent in list(cgroups.folders("memory"))[:1]:
        group = parent / f"reconvene-test-{uuid.uuid4().hex}"
        with contextlib.suppress(OSError):
            group.mkdir()
            break
    else:
        unavailable("this user cannot make a control group")
    try:
        limits = [path for path in (group / "memory.max", group / "memory.limit_in_bytes") if path.exists()]
        if not limits:
            unavailable("this user's control groups have no memory limit")
        limits[0].write_text(f"{mebibytes}M")
        for path in (group / "memory.swap.max", group / "memory.swappiness"):
            path.write_text("0") if path.exists() else None
        yield ("sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs"))
    finally:
        until(lambda: not (group / "cgroup.procs").read_text(), "the control group to empty")
        group.rmdir()
