"""Keeps the garbage collector from taking torch's own objects apart as a worker ends, which takes a second.

Python still ends in full: it joins threads, runs exit handlers, frees the script's objects and the groups,
and runs the destructors of C++. A test that is marked `plain_python` runs without this.
"""

import atexit
import gc
import sys
from importlib.machinery import PathFinder, SourceFileLoader


def unfreeze_the_script():
    """Gives the collector the script's globals alone. It takes an object anew only through the C API."""
    import ctypes

    names = ctypes.py_object(vars(sys.modules["__main__"]))
    ctypes.pythonapi.PyObject_GC_UnTrack(names)
    ctypes.pythonapi.PyObject_GC_Track(names)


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
        atexit.register(unfreeze_the_script)
        gc.disable()
        try:
            super().exec_module(module)
        finally:
            gc.freeze()
            gc.enable()


gc.unfreeze = unfreeze_the_script  # The fork server has each worker call it last.
sys.meta_path.insert(sys.meta_path.index(PathFinder), ColdTorch)
