"""Describes all loaded modules' globals, their classes' attributes, and the objects behind those."""

import collections
import functools
import gc
import json
import random
import re
import sys
import types

DEPTH = 5
ADDRESS = re.compile(r"0x[0-9a-f]{8,}|\b(?:9[34]|1[34]\d)\d{12}\b")
MODULE = types.ModuleType
PLAIN = {str, bytes, int, float, bool, type(None)}


def plain(value):
    if type(value) is int and value.bit_length() > 1000:
        value = hex(value)
    text = repr(value)
    return text if len(text) < 10 else ADDRESS.sub("address", text[:320])[:300]


def parts(value):
    """What a value holds, by the step that leads there. No code of the value's own is run."""
    kind = type(value)
    if issubclass(kind, dict):
        yield from ((f"[{plain(key)}]", each) for key, each in list(dict.items(value)) if type(key) in PLAIN)
    elif kind in (list, tuple) and len(value) > 2 and set(map(type, value)) == {str}:
        yield "{}", plain(sorted(value))  # Many are made from sets of objects, whose order is by address.
    elif kind in (list, tuple):
        yield from ((f"[{index}]", each) for index, each in enumerate(value))
    elif kind in (set, frozenset):
        yield "{}", repr(sorted(plain(each) for each in value if type(each) in PLAIN))
    elif kind is types.FunctionType:
        yield ".__defaults__", value.__defaults__
        yield ".__kwdefaults__", value.__kwdefaults__
        yield ".__closure__", value.__closure__ and gc.get_referents(*value.__closure__)
    elif kind is functools.partial:
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        yield ".state", hash(value.getstate()[1])
    elif kind.__name__ in ("MT19937", "PCG64") and kind.__module__.startswith("numpy"):
        yield ".state", repr(value.state["state"])
    elif kind.__name__ in ("RandomState", "Generator") and kind.__module__.startswith("numpy"):
        yield ".bits", value._bit_generator
    elif kind.__name__ == "Generator" and kind.__module__.startswith("torch"):
        yield ".state", hex(hash(bytes(value.get_state().tolist())))[-8:]
    elif kind.__name__ in ("count", "datetime", "AuthenticationString"):
        yield ".value", repr(value)
    elif not issubclass(kind, MODULE):
        try:
            names = (type if issubclass(kind, type) else object).__getattribute__(value, "__dict__")
        except (AttributeError, TypeError):
            names = None
        if type(names) in (dict, types.MappingProxyType):
            yield from ((f".{name}", each) for name, each in list(names.items()) if name != "__doc__")
        elif kind.__module__ != "builtins":
            yield ".slots", [each for each in gc.get_referents(value) if each is not kind]


def write(path):
    gc.disable()
    modules = {
        name: module for name, module in sorted(sys.modules.items()) if issubclass(type(module), MODULE)
    }
    found, seen = {}, {}
    queue = collections.deque()
    for name, module in modules.items():
        if name.partition(".")[0] not in ("reconvene", "__main__", "__mp_main__", __name__, "kit"):
            found[name] = "a module"
            names = object.__getattribute__(module, "__dict__")
            queue += ((f"{name}:{key}", each, 1) for key, each in list(names.items()) if key[:2] != "__")
    while queue:
        where, value, depth = queue.popleft()
        if type(value) in PLAIN:
            if value is not None:
                found[where] = plain(value)
            continue
        if depth < DEPTH:  # At the last step, only plain values are worth their entries.
            found[where] = type(value).__name__
        if depth < DEPTH and id(value) not in seen:
            seen[id(value)] = value
            queue += ((where + step, each, depth + 1) for step, each in parts(value) if each is not None)
    with open(path, "w") as file:
        file.write(json.dumps(found))  # Only this form uses the encoder in C.
