"""What a stored pickle may do. Where a pickle here calls something, that only makes a file in tmp_path."""

import collections
import configparser
import cProfile
import dataclasses
import enum
import functools
import heapq
import importlib
import io
import logging.handlers
import operator
import os
import pickle
import random
import struct
import sys
import tempfile
import types
import typing
from os import mkdir  # noqa: F401

import numpy
import pytest
import torch

import reconvene as rc
from reconvene.recovery import flat_values
from reconvene.recovery.partitions import Partition
from reconvene.recovery.pickles import verifier
from reconvene.recovery.pickles.allowlist import Allowlist
from reconvene.recovery.pickles.opcodes import MalformedPickle
from reconvene.recovery.pickles.verifier import UnsafePickle, verify

pytestmark = pytest.mark.releases


@pytest.fixture(autouse=True)
def in_tmp_path(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    registered = torch.serialization.get_safe_globals()
    yield
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals(registered)


def touch(name="called", *_):
    open(name, "w").close()


class Report:
    def __init__(self, name="called"):
        touch(name)

    def write(self):
        touch()


class Scratch:
    def __del__(self):
        touch(self.name)


class Log(logging.FileHandler):
    pass


class Folder(tempfile.TemporaryDirectory):
    pass


class Options(dict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Registry:
    def __setitem__(self, name, _):
        touch(name)


class Phase(enum.Enum):
    ONE = 1


class Box(typing.Generic[typing.TypeVar("T")]):
    pass


class Toucher(torch.nn.Module):
    def forward(self):
        touch()


class Renewed:
    def __init__(self):
        self.kind = Renewed

    def __setstate__(self, state):
        self.__init__()


def module_with(forward):
    module = torch.nn.Identity()
    module.forward = forward
    return module


REPORT = object.__new__(Report)


class Calls:
    """Is pickled as this call, with this state."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def named(module, name):
    return push(module) + push(name) + pickle.STACK_GLOBAL


def own(name):
    return named(__name__, name)


def push(value):
    pickler = pickle.Pickler(file := io.BytesIO(), 3)
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()[2:-1]


def tuple_of(*items):
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def call(function, *arguments):
    return function + tuple_of(*arguments) + pickle.REDUCE


def new(kind):
    return kind + pickle.EMPTY_TUPLE + pickle.NEWOBJ


def whole(body):
    return b"\x80\x04" + body + pickle.STOP


def saved_by_torch(value):
    torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    return file.getvalue()


def across_a_frame():
    """To pickletools this is one bytes object. An unpickler may read on from the frame's end instead."""
    hidden = call(named("os", "mkdir"), NAME) + pickle.STOP
    inside = pickle.SHORT_BINBYTES + bytes([len(hidden) + 1]) + b"-" * len(hidden)
    return pickle.FRAME + struct.pack("<Q", len(inside)) + inside + b"-" * (len(hidden) + 1) + hidden


NAME = push("called")
GETATTR = named("builtins", "getattr")
# Each of these really makes the file if it is loaded.
CALLING = {
    "a library's function": call(named("os", "mkdir"), NAME),
    "the script's function": call(own("touch"), NAME),
    "a name that the script has imported": call(own("mkdir"), NAME),
    "through a module of the script": call(own("os.mkdir"), NAME),
    "through a module of the list": call(named("argparse", "_os.mkdir"), NAME),
    "through a function": call(call(own("touch.__globals__.get"), push("touch")), NAME),
    "getattr on a module": call(call(GETATTR, own("os"), push("mkdir")), NAME),
    "getattr on a path": call(call(GETATTR, call(named("pathlib", "Path"), NAME), push("touch"))),
    "the constructor of the script's class": call(own("Report"), NAME),
    "its __init__ by name": call(own("Report.__init__"), push(None), NAME),
    "an inherited constructor": call(call(GETATTR, call(own("Log"), NAME), push("close"))),
    "a partial": call(call(named("functools", "partial"), own("touch"), NAME)),
    "a factory": call(
        named("operator", "getitem"), call(named("collections", "defaultdict"), own("touch")), push(1)
    ),
    "iter with a sentinel": call(
        named("builtins", "list"), call(named("builtins", "iter"), own("touch"), push(None))
    ),
    "reduce": call(named("functools", "reduce"), own("touch"), push(["called", 1])),
    "a nested pickle": call(named("pickle", "loads"), push(pickle.dumps(Calls(touch, ())))),
    "a nested storage": call(
        named("torch.storage", "_load_from_bytes"), push(saved_by_torch(Calls(touch, ())))
    ),
    "torch's rebuilding": call(
        named("torch._tensor", "_rebuild_from_type_v2"), own("touch"), push(torch.Tensor), push(()), push({})
    ),
    "NumPy's generator": call(named("numpy.random._pickle", "__randomstate_ctor"), NAME, own("touch")),
    "a finalizer": new(own("Scratch")) + push({"name": "called"}) + pickle.BUILD + pickle.POP + push(1),
    "a second state": new(own("Report")) + push({"__setstate__": touch}) + pickle.BUILD + NAME + pickle.BUILD,
    "a state after items": new(own("Options"))
    + (push("__setstate__") + own("touch") + pickle.SETITEM)
    + (NAME + pickle.BUILD),
    "items after a state": new(own("Report")) + push({"append": touch}) + pickle.BUILD + NAME + pickle.APPEND,
    "items for no dict": new(own("Registry")) + NAME + push(1) + pickle.SETITEM,
    "INST": pickle.MARK + NAME + pickle.INST + b"os\nmkdir\n",
    "OBJ": pickle.MARK + own("touch") + pickle.OBJ,
}


@pytest.mark.parametrize("body", CALLING.values(), ids=list(CALLING))
def test_a_pickle_that_calls_a_function_is_refused_without_the_call(body):
    with pytest.raises((UnsafePickle, MalformedPickle)):
        verify(whole(body), Allowlist())
    assert not os.path.exists("called")
    try:
        pickle.loads(whole(body))
    except (AttributeError, TypeError):  # The call's result is not what the rest expects.
        pass
    assert os.path.exists("called")


CALLABLE = {
    "a function": touch,
    "a class": Report,
    "a method": REPORT.write,
    "the script's module": Toucher(),
    "torch's module": module_with(touch),
}


@pytest.mark.parametrize("callee", CALLABLE.values(), ids=list(CALLABLE))
@pytest.mark.parametrize("caller", ["a constructor", "a state"])
def test_a_library_cannot_be_made_to_call_a_value_during_the_load(callee, caller):
    trap = types.SimpleNamespace(keys=callee)
    pickled = pickle.dumps(Calls(dict, (trap,)))
    if caller == "a state":
        pickled = whole(new(named("torch.nn.modules.linear", "Identity")) + push(trap) + pickle.BUILD)
    guard = verify(pickled, Allowlist())
    with pytest.raises(MalformedPickle, match="loading its pickle would call"), guard:
        pickle.loads(pickled)
    assert not os.path.exists("called")
    with pytest.raises(TypeError):  # The call's result has no keys.
        pickle.loads(pickled)
    assert os.path.exists("called")


def test_values_that_can_be_called_are_loaded_and_a_profiler_goes_on():
    pickled = pickle.dumps([*CALLABLE.values(), Phase, Phase.ONE, Renewed(), Box[int]()])
    with cProfile.Profile() as profile:
        with verify(pickled, Allowlist()):
            *_, renewed, box = pickle.loads(pickled)
        touch()
    assert renewed.kind is Renewed and box.__orig_class__ == Box[int]
    assert touch.__code__ in [each.code for each in profile.getstats()]


def test_what_is_registered_may_call_a_value():
    torch.serialization.add_safe_globals([heapq.nsmallest])
    pickled = pickle.dumps(Calls(heapq.nsmallest, (1, ["called"], touch)))
    with verify(pickled, Allowlist()):
        assert pickle.loads(pickled) == ["called"]
    assert os.path.exists("called")


def dtype_with(code, *changes):
    state = list(numpy.dtype(code).__reduce__()[2])
    for place, value in changes:
        state[place] = value
    return Calls(*numpy.dtype(code).__reduce__()[:2], tuple(state))


NEW_DTYPE = call(named("numpy", "dtype"), push("f8"), push(False), push(True))
# These would leave a trap for later, change what others share, or corrupt memory. They are never loaded.
HARMFUL = {
    "a library's function as a value": push({"step": os.mkdir}),
    "as a factory": push(collections.defaultdict(os.getpid)),
    "a checked function as a value": push([getattr]),
    "a partial of the script's function": push(functools.partial(touch, "called")),
    "a partial with another function in its state": push(
        Calls(functools.partial, (max,), (touch, (), {}, None))
    ),
    "a partial that passes it on": push(functools.partial(max, ["called"], key=touch)),
    "through a module": push(functools.partial(max, ["called"], key=module_with(touch))),
    "through an alias": push(functools.partial(max, ["called"], key=types.GenericAlias(touch, ()))),
    "a way into an object": push(operator.attrgetter("__init__.__globals__")),
    "a method that the script has not written": call(GETATTR, new(own("Report")), push("__init__")),
    "a module that a wildcard matches": named("torch.nn.functional", "torch"),
    "a class that a wildcard's module has imported": new(named("torch.nn.modules.linear", "Tensor")),
    "a subclass of a dangerous class": new(own("Folder")),
    "an object of the script": own("REPORT"),
    "a state for a class": own("Report") + push((None, {"write": touch})) + pickle.BUILD,
    "a state for a function": own("touch") + push((None, {"__defaults__": ("other",)})) + pickle.BUILD,
    "a state for an enum's member": push(Phase.ONE) + push({"_value_": 2}) + pickle.BUILD,
    "a state for a logger": push(logging.getLogger("a")) + push({"disabled": True}) + pickle.BUILD,
    "a state for a tensor": push(0) + pickle.BINPERSID + push({"a": 1}) + pickle.BUILD,
    "a new enum": call(own("Phase"), push("Other"), push("A B")),
    "a new class": call(named("builtins", "type"), NAME, push(()), push({})),
    "an array on chosen bytes": push(Calls(numpy.ndarray, ((1,), "O", bytes(8)))),
    "objects that do not count as such": push(dtype_with("O", (7, 0))),
    "a field beyond its item": push(dtype_with([("a", "f8")], (4, {"a": (numpy.dtype("f8"), 64)}))),
    "a state for the shared dtype": push(
        Calls(numpy.dtype, ("f8", False, False), dtype_with("f8").reduced[2])
    ),
    "a dtype that is used before its state": tuple_of(NEW_DTYPE),
    "too few objects": push(Calls(*numpy.empty(0).__reduce__()[:2], (1, (9,), numpy.dtype("O"), False, [1]))),
    "a view of an array of objects": push(
        Calls(numpy.ones(1).__reduce_ex__(5)[0], (numpy.array([None]), numpy.dtype("u8"), (1,), "C"))
    ),
    "an extension code": pickle.EXT1 + b"\x01",
    "a call behind a frame": across_a_frame(),
    "half a pickle": pickle.BINBYTES + b"\xff\xff\x00\x00",
}


@pytest.mark.parametrize("body", HARMFUL.values(), ids=list(HARMFUL))
def test_a_pickle_that_could_do_harm_later_is_refused(body):
    with pytest.raises((UnsafePickle, MalformedPickle)):
        verify(whole(body), Allowlist())


def test_a_damaged_pickle_gets_one_of_the_two_errors():
    value = [numpy.zeros(2, [("a", "O")]), functools.partial(max, 1), Options(a=Phase.ONE), REPORT.write]
    pickled, allowlist, numbers = pickle.dumps(value, 3), Allowlist(), random.Random(0)
    refused = 0
    for _ in range(3000):
        damaged = bytearray(pickled)
        damaged[numbers.randrange(len(damaged))] = numbers.choice(pickled)
        try:
            verify(bytes(damaged), allowlist)
        except (UnsafePickle, MalformedPickle):
            refused += 1
    assert 1000 < refused < 3000


def test_only_a_module_that_the_script_imports_somewhere_is_imported(monkeypatch, write, tmp_path):
    body = "open(__name__, 'w').close()\nclass Value: pass\n"
    write("lazy_main.py", "def train():\n    from lazy_package import first\n")
    (tmp_path / "lazy_package").mkdir()
    write("lazy_package/first.py", body + "def more():\n    from .second import Value\n")
    write("lazy_package/second.py", body)
    write("lazy_package/planted.py", body)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        importlib.import_module("lazy_main")
        allowlist = Allowlist()
        verify(whole(new(named("lazy_package.second", "Value"))), allowlist)
        with pytest.raises(UnsafePickle):
            verify(whole(new(named("lazy_package.planted", "Value"))), allowlist)
        assert os.path.exists("lazy_package.second") and not os.path.exists("lazy_package.planted")
        # A resume would not have it, so a commit does not count it either.
        importlib.import_module("lazy_package.planted")
        with pytest.raises(UnsafePickle):
            verify(whole(new(named("lazy_package.planted", "Value"))), allowlist)
        verify(whole(new(named("lazy_package.planted", "Value"))), Allowlist())
    finally:
        for name in [name for name in sys.modules if name.startswith("lazy_")]:
            if name != "lazy_importer":
                del sys.modules[name]


def test_a_listed_library_is_not_imported_from_beside_the_script(monkeypatch, write, tmp_path):
    write("easydict.py", "open('called', 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UnsafePickle):
        verify(whole(new(named("easydict", "EasyDict"))), Allowlist())


def test_an_installed_package_is_the_scripts_own_if_it_names_the_folder(monkeypatch, tmp_path):
    module = types.ModuleType("trainer.values")
    module.__file__ = str(tmp_path / "site-packages/trainer/values.py")
    exec("class Value: pass", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    verify(whole(new(named("trainer.values", "Value"))), Allowlist("trainer.main"))
    with pytest.raises(UnsafePickle):
        verify(whole(new(named("trainer.values", "Value"))), Allowlist("other"))


def checked_part(**values):
    part = Partition()
    part.allowlist = Allowlist()
    for name, value in values.items():
        part.put(name, value)
    return part


def again(value):
    flat = checked_part(value=value).flatten()["value"]
    return flat_values.unflatten(flat.treespec, flat.tensors.__getitem__)[1]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_torchs_objects_inside_a_plain_value_need_no_registration():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
    found = again(
        types.SimpleNamespace(
            generator=torch.Generator().manual_seed(6),
            sparse=[torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr()],
            after_warmup=torch.optim.lr_scheduler.StepLR(optimizer, 7),
            noise=torch.distributions.Normal(0, 2),
            best=torch.ones(2).max(0),
            scaler=torch.amp.GradScaler("cpu"),
            critic=torch.nn.utils.spectral_norm(torch.nn.Linear(1, 1)),
        )
    )
    assert (found.generator.initial_seed(), found.after_warmup.step_size, found.noise.scale) == (6, 7, 2)
    assert all(each.to_dense().equal(torch.eye(2)) for each in found.sparse) and found.best.values == 1


def test_a_name_that_the_script_has_moved_is_followed_and_one_that_is_gone_is_marked(monkeypatch):
    monkeypatch.setitem(globals(), "OldName", Options)
    verify(whole(new(own("OldName"))), Allowlist())
    with pytest.raises(UnsafePickle) as raised:
        verify(whole(tuple_of(new(own("Gone")), own("Folder"))), Allowlist())
    assert [(each.name, each.is_missing) for each in raised.value.refused] == [
        ("Gone", True),
        ("Folder", False),
    ]


def test_the_names_of_numpy_1_and_of_python_3_13_are_known():
    pickled = pickle.dumps([numpy.ones(2)[::2], numpy.float32(1)], 3).replace(b"numpy._core", b"numpy.core")
    verify(pickled, Allowlist())
    constructor = named("numpy.random._pickle", "__bit_generator_ctor")
    generator = call(named("numpy.random._pickle", "__generator_ctor"), push("PCG64"), constructor)
    verify(whole(tuple_of(generator, call(named("pathlib._local", "PosixPath"), NAME))), Allowlist())


@dataclasses.dataclass
class Schema:
    rates: list[float] = dataclasses.field(default_factory=lambda: [0.1])
    name: str | None = None
    phase: Phase = Phase.ONE


def test_omegaconfs_configs_need_no_registration():
    omegaconf = pytest.importorskip("omegaconf").OmegaConf
    for config in (omegaconf.create({"a": [1, {"b": "${a.0}"}]}), omegaconf.structured(Schema)):
        assert again(config) == config


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")  # torchdata calls it.
def test_the_states_of_torchdata_and_datasets_need_no_registration():
    loaders, datasets = pytest.importorskip("torchdata.stateful_dataloader"), pytest.importorskip("datasets")
    stream = datasets.Dataset.from_dict({"x": range(8)}).to_iterable_dataset(2).shuffle(seed=1, buffer_size=2)
    for loader in (loaders.StatefulDataLoader(range(8), shuffle=True), loaders.StatefulDataLoader(stream)):
        next(iter(loader))
        assert again(loader)["_num_yielded"] == 1


@pytest.mark.slow
def test_hugging_faces_configs_need_no_registration(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    own = type("OwnConfig", (transformers.PretrainedConfig,), {"__module__": __name__})
    monkeypatch.setitem(globals(), "OwnConfig", own)
    assert type(again(own())) is own
    configs = [transformers.GPT2Config(n_layer=1), transformers.CLIPConfig(), transformers.GenerationConfig()]
    configs += [transformers.TrainerState(epoch=2), transformers.TrainingArguments(tmp_path, use_cpu=True)]
    assert [str(each) for each in again(configs)] == [str(each) for each in configs]


@pytest.mark.parametrize(
    "unusual",
    [
        os.getpid,
        functools.partial(touch, "called"),
        Calls(touch, ()),
        Calls(Report, ("called",)),
        logging.Formatter(),
        numpy.save,
        configparser.ConfigParser(),
    ],
)
@pytest.mark.parametrize("holder", ["a list", "a list with a tensor", "an optimizer", "a module"])
def test_a_value_is_named_as_soon_as_it_is_gained_and_the_line_allows_it(unusual, holder):
    class Module(torch.nn.Module):
        def get_extra_state(self):
            return items

    items = [max, functools.partial(max, 1), numpy.mean, Calls(list, ())][: 3 + (type(unusual) is not Calls)]
    holders = {
        "a list": lambda: items,
        "a list with a tensor": lambda: [torch.ones(1), items],
        "an optimizer": lambda: torch.optim.SGD([{"params": [torch.ones(1)], "items": items}]),
        "a module": Module,
    }
    part = checked_part(held=holders[holder]())
    for _ in range(2):
        part.flatten()
    items.append(unusual)
    for _ in range(2):
        with pytest.raises(rc.RecoveryError, match=r"^state\.held cannot be committed") as raised:
            part.flatten()
    line = str(raised.value).partition("elastic function: ")[2]
    exec(f"def main():\n    torch.ones(1)\n    {line}\nmain()", {"torch": torch})
    with pytest.raises(rc.RecoveryError):  # A resume comes before whatever the elastic function does.
        part.flatten()
    checked_part(held=holders[holder]()).flatten()
    assert not os.path.exists("called")


def test_steady_commits_verify_nothing(monkeypatch):
    optimizer = torch.optim.SGD([{"params": [torch.ones(1)], "phase": Phase.ONE}])
    part = checked_part(model=torch.nn.Linear(1, 1), optimizer=optimizer, history=[])
    verified = []
    monkeypatch.setattr(verifier, "verify", lambda pickled, _: verified.append(pickled))
    for step in range(5):
        part.values["history"] += [numpy.float32(step), functools.partial(max, step), Options(step=step)]
        optimizer.param_groups[0]["lr"] = step
        part.flatten()
        assert len(verified) == 3
