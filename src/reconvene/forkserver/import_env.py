"""Makes the fork server look to libraries as a worker would, for as long as they are imported."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator

from reconvene import log
from reconvene._compat.linux import PR_SET_CHILD_SUBREAPER, prctl
from reconvene.forkserver.parent import BLOCKED_SIGNALS
from reconvene.forkserver.patches import observe

# Makes torch.cuda.is_available() leave the driver alone, which could not be forked afterwards.
FORK_SAFE_CUDA_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


@contextlib.contextmanager
def script_folder_first(script: str | None) -> Iterator[None]:
    """Python adds it just before it runs the script, so it is taken back afterwards."""
    if sys.flags.safe_path:
        yield
        return
    if script is None:
        folder = os.getcwd()
    else:
        folder = (
            os.path.abspath(script) if os.path.isdir(script) else os.path.dirname(os.path.realpath(script))
        )
    sys.path.insert(0, folder)
    yield
    with log.suppress(ValueError):
        sys.path.remove(folder)


@contextlib.contextmanager
def main_named(path: str | None, *, as_module: bool, through_runpy: bool) -> Iterator[None]:
    main, launcher = sys.modules["__main__"], sys.argv[0]
    if path:
        main.__file__ = os.path.abspath(path)
    if through_runpy:
        del sys.argv[0]
    elif as_module and path:
        sys.argv[0] = path
    yield
    vars(main).pop("__file__", None)
    if through_runpy:
        sys.argv.insert(0, launcher)
    elif as_module:
        sys.argv[:1] = [launcher]


@contextlib.contextmanager
def like_a_worker() -> Iterator[None]:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, BLOCKED_SIGNALS)  # What an import starts inherits the mask.
    prctl(PR_SET_CHILD_SUBREAPER, 1)  # So that a daemon which it starts is seen as our child.
    written = {FORK_SAFE_CUDA_CHECK} & os.environ.keys()
    os.environ.setdefault(FORK_SAFE_CUDA_CHECK, "1")
    with observe(type(os.environ), "__setitem__", before=lambda _, name, __: written.add(name)):
        yield
    if FORK_SAFE_CUDA_CHECK not in written:  # Lightning sets it too.
        os.environ.pop(FORK_SAFE_CUDA_CHECK, None)
    prctl(PR_SET_CHILD_SUBREAPER, 0)
    signal.pthread_sigmask(signal.SIG_BLOCK, BLOCKED_SIGNALS)
