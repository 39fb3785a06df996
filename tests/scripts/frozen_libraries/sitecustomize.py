"""Keeps a worker from taking its libraries apart as it ends, which takes more CPU than most tests' work.

It still joins threads, runs exit handlers, and frees the script's objects, ours and the groups. A test that
is marked `plain_python` runs without this.
"""

import atexit
import gc
import sys
from importlib.machinery import PathFinder, SourceFileLoader

import cheap_imports  # noqa: F401

TAKEN_APART = ("__main__", "reconvene", "torch.distributed.distributed_c10d")


def spare_the_libraries():
    """Runs after the libraries' own exit handlers."""
    import ctypes

    # The collector gets the script's globals alone. It takes an object anew only through the C API.
    names = ctypes.py_object(vars(sys.modules["__main__"]))
    ctypes.pythonapi.PyObject_GC_UnTrack(names)
    ctypes.pythonapi.PyObject_GC_Track(names)

    # Python empties only the modules that it lists.
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in sys.modules.items()}
    installed = [
        name for name in files if "-packages/" in str(files[name]) and not name.startswith(TAKEN_APART)
    ]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([sys.modules.pop(name) for name in installed]))
    sys.modules["deepspeed"] = None  # An engine's finalizer imports from it, which would load torch again.

    # C calls this with the exit status, before torch's destructors take its operators out of their tables.
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)


class ColdTorch(SourceFileLoader):
    """Imports torch as the fork server does: with the collector paused, and frozen afterwards."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        is_fork_server = not gc.get_threshold()[0]
        if name != "torch" or is_fork_server or not gc.isenabled():
            return None
        if (spec := PathFinder.find_spec(name)) and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module):
        atexit.register(spare_the_libraries)
        gc.disable()
        try:
            super().exec_module(module)
        finally:
            gc.freeze()
            gc.enable()


def unfreeze(real=gc.unfreeze):
    """The fork server also has each worker call this last, as an exit handler."""
    return real() if sys._getframe().f_back else spare_the_libraries()


gc.unfreeze = unfreeze
sys.meta_path.insert(sys.meta_path.index(PathFinder), ColdTorch)
