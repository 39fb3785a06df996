"""What differs between the releases of torch. Importing this does not import torch.

Version numbers decide only for old releases, which no longer change. Otherwise the feature is looked for.
"""

import atexit
import functools
import importlib.util
import io
import os
import pickle
import re
import sys
import tempfile
import threading
import weakref
from typing import Any

from reconvene import log
from reconvene._compat import available, linux, require

OLDEST = (2, 6)
GLOO_THREAD = "pt_gloo_runloop"

_prefixes: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def installed() -> str:
    """Returns the version of the torch that an import would find, or nothing if it cannot be read."""
    # Not from the package's metadata, which a source tree lacks, and which may be another copy's.
    with log.suppress(OSError, ValueError):
        spec = importlib.util.find_spec("torch")
        if spec and spec.origin:
            with open(os.path.join(os.path.dirname(spec.origin), "version.py"), "rb") as file:
                if found := re.search(rb"^__version__\b.*?['\"]([\w.+]+)", file.read(), re.MULTILINE):
                    return found[1].decode()
    return ""


def is_before(release: tuple[int, int]) -> bool:
    """Tells whether the installed torch is known to be older than this release."""
    found = re.match(r"(\d+)\.(\d+)", installed())
    return found is not None and (int(found[1]), int(found[2])) < release


def require_supported(error: type[Exception]) -> None:
    """Raises an error of this type, with one line, if the installed torch is too old."""
    if is_before(OLDEST):
        raise error(
            f"torch {OLDEST[0]}.{OLDEST[1]} or newer is needed, but {sys.executable} has {installed()}"
        )


def libuv_takes_a_listener() -> bool:
    """Tells whether TCPStore's default server can use a socket that listens already, as the older one can."""
    return not is_before((2, 8))


def clone_store(store: Any) -> Any:
    """Returns a store on a connection of its own, which shares its keys with the other clones of this one."""
    if hasattr(store, "clone"):
        return store.clone()
    # Before torch 2.8 a store does not tell its prefixes, so all ranks agree on a new one.
    if store not in _prefixes:
        require(store, "_underlying_non_prefix_store", feature="Horovod's API")
        _prefixes[store] = store.compare_set("prefix of clones", "", os.urandom(16).hex()).decode()
    dist, inner = sys.modules["torch.distributed"], store._underlying_non_prefix_store
    if isinstance(inner, dist.TCPStore):
        inner = dist.TCPStore(inner.host, inner.port, is_master=False, timeout=inner.timeout)
    return dist.PrefixStore(_prefixes[store], inner)


def delegate_new_group() -> None:
    """Makes `new_group` call the default group's method of that name, if it has one, as new releases do."""
    if not is_before((2, 13)):
        return
    c10d: Any = sys.modules["torch.distributed.distributed_c10d"]
    require(c10d, "_new_group_with_tag", "_get_default_group", feature="recovery")
    make = c10d._new_group_with_tag

    def delegating(*arguments: Any, **keywords: Any) -> Any:
        return getattr(c10d._get_default_group(), "new_group", make)(*arguments, **keywords)

    c10d._new_group_with_tag = delegating


def portable_metadata(pickled: bytes) -> bytes:
    """Rewrites metadata that this process has pickled, so that every supported torch and Python loads it."""

    class Pickler(pickle.Pickler):
        """Writes what newer releases have added in the form that older ones read."""

        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, os.PathLike):  # Python 3.13 names a module that 3.12 lacks.
                return str, (os.fspath(item),)
            if type(item).__name__ == "TensorProperties":  # torch 2.15 adds strides, which 2.14 refuses.
                return type(item), (), item.__getstate__()[:5]
            return NotImplemented

    metadata, file = pickle.loads(pickled), io.BytesIO()
    metadata.planner_data = metadata.planner_data or {}  # torch 2.6's `dcp_to_torch_save` fails on None.
    Pickler(file).dump(metadata)
    return file.getvalue()


@functools.cache
def repair_gloo() -> None:
    """Makes the Gloo groups of an old release end as those of a new one do. torch must be loaded."""
    dist = sys.modules["torch.distributed"]
    if is_before((2, 10)):
        _free_groups_without_gil(dist.ProcessGroup)
    if is_before((2, 11)) and hasattr(dist, "ProcessGroupGloo"):
        _name_threads(dist.ProcessGroupGloo)


def _free_groups_without_gil(group_class: Any) -> None:
    """Keeps the end of a group from deadlocking with Gloo's threads, which it joins, and which need the GIL.

    A group's Python object holds the GIL as it is freed, but its backend's does not. So we keep that one
    until the group is gone.
    """
    if not available(group_class, "_register_backend", otherwise="a worker may hang as it frees a group"):
        return
    register = group_class._register_backend
    # pybind11 clears an object's weak references after its C++ destructor has run.
    kept: weakref.WeakKeyDictionary[object, list[object]] = weakref.WeakKeyDictionary()

    @functools.wraps(register)
    def keeping(group: object, *arguments: object, **keywords: object) -> None:
        register(group, *arguments, **keywords)
        kept.setdefault(group, []).extend([*arguments, *keywords.values()])

    group_class._register_backend = keeping


def _name_threads(backend_class: Any) -> None:
    """Gives Gloo's threads the name by which a worker finds them, to wait for them before it ends."""
    build = backend_class.__init__

    def native_threads() -> set[int]:
        return {each.id for each in linux.threads()} - {each.native_id for each in threading.enumerate()}

    @functools.wraps(build)
    def naming(*arguments: object, **keywords: object) -> None:
        before = native_threads()
        build(*arguments, **keywords)
        for thread in native_threads() - before:
            with log.suppress(OSError), open(f"/proc/self/task/{thread}/comm", "w") as name:
                name.write(GLOO_THREAD)

    backend_class.__init__ = naming


# Its import is the only use of that folder in a script without RemoteModule.
REMOTE_MODULE = "torch.distributed.nn.api.remote_module"


def put_off_template_folder() -> None:
    """Removes the temporary folder that importing torch._dynamo makes in old releases.

    Forks would share it, and the first to exit would delete it. Only a scripted RemoteModule writes there,
    so a process gets its own when it builds one.
    """
    module: Any = sys.modules.get("torch.distributed.nn.jit.instantiator")
    if not (shared := getattr(module, "_TEMP_DIR", None)):
        return
    names = ("_do_instantiate_remote_module_template", "INSTANTIATED_TEMPLATE_DIR_PATH")
    require(module, *names, feature="preloading it")
    module._TEMP_DIR, module.INSTANTIATED_TEMPLATE_DIR_PATH = None, ""
    shared.cleanup()
    with log.suppress(ValueError):
        sys.path.remove(shared.name)
    instantiate = module._do_instantiate_remote_module_template

    @functools.wraps(instantiate)
    def in_own_folder(*arguments: Any, **keywords: Any) -> Any:
        if not module.INSTANTIATED_TEMPLATE_DIR_PATH:
            own = tempfile.TemporaryDirectory()
            atexit.register(own.cleanup)
            module.INSTANTIATED_TEMPLATE_DIR_PATH = own.name
            sys.path.append(own.name)
        return instantiate(*arguments, **keywords)

    module._do_instantiate_remote_module_template = in_own_folder
