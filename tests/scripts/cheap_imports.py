"""Makes the imports of a test's process cheaper, and leaves what they define and how Python ends as it is.

Each of three things takes a twentieth or so of an import: compiling the methods of dataclasses, which no .pyc
file holds, `inspect`'s search for the module that defines an operator, and the collector's small rounds.
Run as a script, this stores those methods by their text, so none can be out of date.
"""

import gc
import marshal
import os
import sys

# Each environment has its own torch.
ENVIRONMENT = f"{sys.implementation.cache_tag}.{os.path.basename(sys.prefix).lstrip('.')}"
STORED = os.path.join(os.path.dirname(__file__), "__pycache__", f"methods.{ENVIRONMENT}")
# They come early among the imports of torch and of our processes, which load `dataclasses` and `inspect` too.
FIRST_MODULES = ("torch._utils_internal", "reconvene.log")
LIBRARIES = (
    "torch._dynamo",
    "torch.distributed.run",
    "reconvene.cli.run",
    "reconvene.forkserver.server",
    "reconvene.recovery.api",
    "reconvene.recovery.checkpoint.last_save",
)


class Shortcuts:
    """An import hook that finds nothing, and puts the shortcuts in place before they are first of use."""

    are_in_place = False

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name in FIRST_MODULES and not cls.are_in_place:
            cls.are_in_place = True
            use_stored_methods()
            ask_frames_for_their_modules()


def use_stored_methods():
    import dataclasses

    with open(STORED, "rb") as file:
        stored = marshal.loads(file.read())
    dataclasses.exec = lambda text, *names: exec(
        marshal.loads(stored[text]) if text in stored else text, *names
    )


def ask_frames_for_their_modules():
    """`inspect` resolves the path of every loaded module, to find the one with a frame's file."""
    import inspect

    def getmodule(value, *rest, search=inspect.getmodule):
        if inspect.isframe(value):
            module = sys.modules.get(value.f_globals.get("__name__"))
            if getattr(module, "__file__", None) == value.f_code.co_filename:
                return module
        return search(value, *rest)

    inspect.getmodule = getmodule


def store():
    import dataclasses

    texts = set()
    dataclasses.exec = lambda text, *names: texts.add(text) or exec(text, *names)
    for name in LIBRARIES:
        __import__(name)
    os.makedirs(os.path.dirname(STORED), exist_ok=True)
    with open(draft := f"{STORED}.{os.getpid()}", "wb") as file:
        marshal.dump({text: marshal.dumps(compile(text, "<string>", "exec")) for text in texts}, file)
    os.replace(draft, STORED)


if __name__ == "__main__":
    store()
# Under its other name, conftest.py only asks where the methods are.
elif __name__ == "cheap_imports" and os.path.exists(STORED):
    gc.set_threshold(50_000)
    sys.meta_path.insert(0, Shortcuts)
