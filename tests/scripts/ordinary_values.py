"""Saves values of all ordinary kinds in the folder argv[1], or resumes from it and compares them.

It uses only what the first release had, which has written tests/recovery/checkpoint/format_1_ordinary.
"""

import argparse
import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import io
import logging
import math
import operator
import pathlib
import pickle
import random
import re
import sys
import types
import typing
import uuid
import warnings

import numpy as np
import ordinary_classes
import torch

import reconvene as rc

Point = collections.namedtuple("Point", "x y")


class Phase(enum.Enum):
    WARM = 1
    HOT = 2


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Best(typing.NamedTuple):
    loss: float
    weights: torch.Tensor


@dataclasses.dataclass
class Run(typing.Generic[typing.AnyStr]):
    phase: Phase
    folder: pathlib.Path


class Meter:
    def __init__(self, total):
        self.total, self.log, self.file = total, logging.getLogger("meter"), sys.stdout
        self.on_step = self.reset

    def reset(self):
        self.total = 0

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "file"}

    def __setstate__(self, state):
        vars(self).update(state, file=sys.stdout)


class Slotted:
    __slots__ = ("count",)

    def __init__(self, count):
        self.count = count


class Reduced:
    def __init__(self, size):
        self.size = size

    def __reduce__(self):
        return Reduced, (self.size,)


class Options(dict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


class History(list):
    pass


class Diverged(ValueError):
    pass


class Tagged(torch.Tensor):
    pass


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.GELU())
        self.activation = torch.nn.functional.relu


def new_count():
    return 0


def plain_values():
    torch.manual_seed(1)
    moment = datetime.datetime(2020, 1, 2, 3, 4, tzinfo=datetime.UTC)
    record = np.dtype([("step", "i4"), ("name", "O"), ("at", "f8", (2,))], align=True)
    ring = []
    ring.append((ring,))
    with warnings.catch_warnings(action="ignore"):
        quantized = torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)
    return {
        "builtins": [
            1j,
            2**80,
            b"\0",
            bytearray(2),
            {1},
            frozenset([2]),
            range(3),
            slice(1, None),
            ...,
            ring,
        ],
        "collections": [
            collections.OrderedDict(a=1),
            collections.Counter("aab"),
            collections.deque([1], 5),
            collections.defaultdict(list, a=[1]),
            collections.defaultdict(new_count),
            collections.defaultdict(functools.partial(collections.deque, maxlen=3)),
            collections.ChainMap({"a": 1}),
            collections.UserDict(a=1),
            collections.UserList([1]),
            array.array("d", [1]),
        ],
        "namespaces": [argparse.Namespace(rate=1), types.SimpleNamespace(rate=2)],
        "numbers": [decimal.Decimal("1.5"), fractions.Fraction(1, 3), uuid.UUID(int=5)],
        "times": [moment, moment.date(), moment.timetz(), datetime.timedelta(1)],
        "texts": [
            re.compile("a+", re.I),
            pathlib.Path("/a"),
            pathlib.PureWindowsPath("c:/"),
            io.BytesIO(b"a"),
        ],
        "errors": [KeyError("a"), Diverged(1)],
        "records": [Point(1, 2), Best(0.5, torch.ones(2)), Run(Phase.HOT, pathlib.Path("b")), ~Access.READ],
        "objects": [
            Meter(3),
            Slotted(4),
            Reduced(5),
            Options(a=1),
            History([1]),
            types.SimpleNamespace(h=Head()),
        ],
        "of_a_module": [
            ordinary_classes.Settings(0.1, (1, 2)),
            ordinary_classes.Outer.Inner(2),
            ordinary_classes.halve,
        ],
        "functions": [min, math.sqrt, operator.lt, operator.attrgetter("host"), np.mean, np.tanh, torch.tanh],
        "more_functions": [
            torch.nn.functional.gelu,
            functools.partial(torch.nn.LayerNorm, eps=0.1),
            Meter,
            str,
        ],
        "annotations": [typing.Any, typing.Optional[int], list[int], int | None, type(None)],  # noqa: UP045
        "arrays": [
            np.arange(6.0).reshape(2, 3),
            np.arange(6).reshape(2, 3)[:, ::2],
            np.array([{"a": 1}, None, Point(1, 2)], object),
            np.array(["ab", "c"]),
            np.array(["2020-01-01"], "datetime64[D]"),
            np.zeros(2, record),
            np.zeros(2, [("a", ">i2")]).view(np.recarray),
            np.ma.array([1, 2], mask=[0, 1]),
            np.array(3, object),
        ],
        "scalars": [np.float32(1), np.int64(2), np.bool_(1), np.str_("a"), np.dtype("f2"), np.float64],
        "generators": [
            0,
            random.Random(1),
            np.random.default_rng(2),
            np.random.RandomState(3),
            np.random.Philox(4),
            np.random.SeedSequence(5),
        ],
        "torch": [torch.bfloat16, torch.device("cpu"), torch.Size([1]), torch.strided, torch.channels_last],
        "tensors": [
            quantized,
            torch.ones(2).as_subclass(Tagged),
            torch.__version__,
        ],
    }


def described(value):
    """Something that is equal for equal values, whatever their `==` does."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, item):
            if isinstance(item, torch.Tensor):
                dense = item.dequantize() if item.is_quantized else item.to_dense()
                return str, (f"{type(item)} {item.dtype} {item.layout} {dense.tolist()}",)
            if isinstance(item, np.ndarray):
                return str, (f"{type(item)} {item.dtype} {item.tolist()}",)
            if isinstance(item, pathlib.PurePath):
                return str, (repr(item),)
            if isinstance(item, type(torch.__version__)):  # Another release may have saved it.
                return str, ("a version",)
            if isinstance(item, Meter):
                return str, (f"{item.total} {item.log} {item.file} {item.on_step == item.reset}",)
            if isinstance(item, torch.nn.Module):
                return tuple, ((repr(item), *item.state_dict().values()),)
            return NotImplemented

    pickler = Pickler(file := io.BytesIO())
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()


def comparable(values):
    (ring,) = values["builtins"][-1:]
    assert ring[0][0] is ring
    return {name: described(value[:-1] if name == "builtins" else value) for name, value in values.items()}


def main():
    rc.init()
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(
        [{"params": model.parameters(), "phase": Phase.WARM, "scale": np.float64(2)}]
    )
    schedulers = [
        torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5]),
        torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10),
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1),
    ]
    scaler = torch.amp.GradScaler("cpu")
    state = rc.State(model=model, optimizer=optimizer, schedulers=schedulers, scaler=scaler)
    state.checkpoint_to(sys.argv[1])

    @rc.elastic
    def train(state):
        if state.commits:
            expected = comparable(plain_values())
            found = comparable({name: getattr(state, name) for name in expected})
            assert found == expected, [name for name in expected if found[name] != expected[name]]
            assert [each.last_epoch for each in schedulers] == [state.commits] * 3
            print(f"resumed {len(found)} kinds")
        else:
            for name, value in plain_values().items():
                setattr(state, name, value)
        model(torch.ones(2)).backward()
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
        state.commit()

    train(state)


if __name__ == "__main__":
    main()
