"""The globals of the standard library and of other libraries that ordinary values name in their pickles.

Many are private. They are only compared with a pickle's names, so one that a release lacks does no harm.
"""

import enum
import functools
import importlib
import re
import sys

from reconvene import log

# These have moved, and pickles hold both names.
_MOVED = {"numpy.core": "numpy._core", "pathlib._local": "pathlib", "_operator": "operator"}
_MOVED |= {"_functools": "functools"}


class Use(enum.Flag):
    """What a pickle may do with a global."""

    NONE = 0
    VALUE = enum.auto()
    """It may be a value, which the script may call later."""
    BIND = enum.auto()
    """It is harmless with any arguments, so a `functools.partial` may hold it."""
    NEW = enum.auto()
    """It is a class whose `__new__` may be called."""
    CALL = enum.auto()
    """It may be called during the load."""
    FILL = enum.auto()
    """What it returns is a new object, which may be given items and a state."""


_FUNCTION = Use.VALUE | Use.BIND
_CONSTRUCTOR = _FUNCTION | Use.NEW | Use.CALL | Use.FILL
_CLASS = Use.VALUE | Use.NEW | Use.FILL
_SHARED = Use.VALUE | Use.CALL  # What it returns may be in a cache, so that must stay as it is.

GETATTR = "builtins.getattr"
PARTIAL = "functools.partial"
DTYPE = "numpy.dtype"
RECORD = "numpy.record"
ARRAY = "numpy._core.multiarray._reconstruct"
MASKED_ARRAY = "numpy.ma.core._mareconstruct"
ARRAY_ON_BYTES = "numpy._core.numeric._frombuffer"
STORAGE = "torch.storage._load_from_bytes"
TENSOR_SUBCLASS = "torch._tensor._rebuild_from_type_v2"
GENERATORS = [f"numpy.random._pickle.__{each}_ctor" for each in ("generator", "bit_generator", "randomstate")]
STORAGE_TYPE = re.compile(r"torch(\.storage|\.cuda)?\.\w+Storage")
TORCH_OPERATORS = "torch._C._VariableFunctionsClass"
# They are harmless only with the arguments that the verifier requires, so they cannot be values.
CHECKED = {GETATTR, STORAGE, TENSOR_SUBCLASS, "builtins.type", "builtins.iter", "functools.reduce"}
CHECKED |= {"operator.getitem", "operator.attrgetter", PARTIAL, DTYPE}

# Each is a regular expression for a module, and one for its names, in which a space means "or".
_TABLE = {
    _CONSTRUCTOR: {
        "builtins": "list tuple dict set frozenset bytearray complex range slice object int float bool",
        "collections": "OrderedDict defaultdict Counter deque ChainMap UserDict UserList UserString",
        "types": "SimpleNamespace",
        "argparse": "Namespace",
        "array": "array _array_reconstructor",
        "itertools": "count cycle repeat",
        "operator": "itemgetter",
        "decimal": "Decimal",
        "fractions": "Fraction",
        "datetime": "date time datetime timedelta timezone",
        "time": "struct_time",
        "pathlib": "(Pure)?(Posix|Windows)?Path",
        "random": "Random",
        "_io": "BytesIO StringIO",
        "torch": "Size device",
        r"torch\._C": "Generator",
        r"torch\.return_types": r"[a-z]\w*",
        r"torch\.torch_version": "TorchVersion",
        r"numpy\.random\.(_mt19937|_pcg64|_philox|_sfc64)": "MT19937 PCG64 PCG64DXSM Philox SFC64",
    },
    _CLASS | Use.BIND: {
        r"torch\.nn\.modules\.[a-z]+": r"[A-Z]\w* _WrappedHook",
        r"torch\.optim\.[a-z][a-z_]*": r"[A-Z]\w*",
        r"torch\.distributions\.[a-z][a-z_]*": r"_?[A-Z]\w*",
    },
    _CLASS: {
        "builtins": "str bytes",
        "uuid": "UUID",
        r"torch\.amp\.grad_scaler": "GradScaler",
        r"torch\.nn\.utils\.(spectral|weight)_norm": r"(Spectral|Weight)Norm\w*",
        r"torch\.utils\.data\.(dataset|sampler|distributed)": r"\w*(Dataset|Subset|Sampler)",
        r"omegaconf\.(dictconfig|listconfig|tupleconfig|nodes|base)": r"\w+(Config|Node) \w*Metadata",
        r"transformers\.(models\.\w+\.|generation\.)?configuration_\w+": r"\w+Config",
        r"transformers\.(training_args(_seq2seq)?|trainer_callback)": r"\w+Arguments Trainer(State|Control)",
        r"accelerate\.state": "PartialState",
        r"pydantic\.main": "BaseModel",
        r"easydict": "EasyDict",
        r"lightning[._]fabric\.utilities\.data": "AttributeDict",
    },
    Use.VALUE | Use.CALL | Use.FILL: {
        r"numpy\._core\.multiarray": "_reconstruct",
        r"numpy\.ma\.core": "_mareconstruct",
        r"numpy\.random\._pickle": "__(generator|bit_generator|randomstate)_ctor",
        r"numpy\.random\.bit_generator": r"SeedSequence Seedless\w+ __pyx_unpickle_Seed\w+",
    },
    _SHARED: {
        "re": "_compile",
        "logging": "getLogger",
        "types": "GenericAlias",
        "zoneinfo": r"ZoneInfo(\._unpickle)?",
        r"numpy\._core\.multiarray": "scalar",
        r"numpy\._core\.numeric": "_frombuffer",
        r"numpy\._core\._internal": "_convert_to_stringdtype_kwargs",
        "torch": "from_numpy",
        r"torch\.serialization": "_get_layout",
        r"torch\._utils": "_rebuild_(tensor(_v[23])?|parameter(_with_state)?|qtensor|sparse_tensor) "
        "_rebuild_(nested_tensor|meta_tensor_no_storage|wrapper_subclass)",
    },
    _FUNCTION: {
        "builtins": "abs all any divmod len max min pow repr round sorted sum",
        "math": r"[a-z]\w*",
        r"torch\.amp\.grad_scaler": "_refresh_per_optimizer_state",
        "statistics": "mean fmean median stdev variance",
        "operator": "add sub mul truediv floordiv mod pow neg abs lt le eq ne ge gt and_ or_ xor not_ matmul",
        "numpy": "array asarray zeros ones empty full arange linspace stack concatenate clip where "
        "(nan)?(mean|median|std|var|sum|prod|min|max) a(rg)?m(in|ax) percentile quantile "
        r"(u?int|float|complex)\d+ u?longlong c?longdouble bool_? str_ bytes_ object_ datetime64 timedelta64",
        r"torch\.nn\.(functional|init)": r"[a-z]\w*",
        r"torch\._C\._(nn|special|linalg|fft)": r"[a-z]\w*",
    },
    Use.VALUE: {
        "builtins": "Ellipsis NotImplemented",
        "typing": r"[A-Z]\w*(?<!ForwardRef)",
        r"collections\.abc": r"[A-Z]\w*",
        "abc": "ABC",
        "enum": "Enum IntEnum StrEnum ReprEnum Flag IntFlag",
        r"numpy(\.rec|\.ma|\.ma\.core)?": "ndarray recarray record void matrix MaskedArray",
        "torch": r"\w*Tensor",
        r"torch\._C": "_?TensorBase _VariableFunctionsClass",
        r"torch\.nn\.parameter": "Parameter",
    },
}
_PATTERNS = [
    (re.compile(module), re.compile(names.replace(" ", "|")), use)
    for use, modules in _TABLE.items()
    for module, names in modules.items()
]
# A checkout of one of these is no part of the script, wherever it lies.
LIBRARIES = frozenset(["reconvene", "torch", "numpy", "transformers", "accelerate", "datasets", "lightning"])


def canonical(module: str) -> str:
    """Returns the name that a module has in this file."""
    for old, new in _MOVED.items():
        if module == old or module.startswith(f"{old}."):
            return new + module.removeprefix(old)
    return module


@functools.lru_cache(4096)
def use_of(module: str, name: str) -> Use:
    """Returns what any pickle may do with a global of this name."""
    module = canonical(module)
    if f"{module}.{name}" in CHECKED:
        return Use.CALL | Use.FILL
    for modules, names, use in _PATTERNS:
        if modules.fullmatch(module) and names.fullmatch(name):
            return use if r"\w" not in names.pattern or _is_defined_in(module, name) else Use.NONE
    torch = sys.modules["torch"]
    if module == "builtins":
        found = vars(sys.modules[module]).get(name)
        return _CONSTRUCTOR if isinstance(found, type) and issubclass(found, BaseException) else Use.NONE
    if f"{module}.{name.partition('.')[0]}" == TORCH_OPERATORS:
        operator = name.partition(".")[2]
        is_math = hasattr(torch.Tensor, operator) or operator in vars(torch.nn.functional)
        is_math |= operator in ("zeros", "ones", "cat", "stack", "tensor")
        return _FUNCTION if is_math and not operator.startswith("_") else Use.NONE
    # A memory format is named through any module that has imported torch.
    has_torch = getattr(sys.modules.get(module), "__dict__", {}).get("torch") is torch
    if module == "torch" or (has_torch and name.startswith("torch.")):
        found = vars(torch).get(name.removeprefix("torch."))
        return _FUNCTION if isinstance(found, torch.dtype | torch.qscheme | torch.memory_format) else Use.NONE
    if module in ("numpy", "numpy._core._multiarray_umath") and (numpy := sys.modules.get("numpy")):
        return _FUNCTION if isinstance(vars(numpy).get(name), numpy.ufunc) else Use.NONE
    return Use.NONE


def _is_defined_in(module: str, name: str) -> bool:
    """Keeps a wildcard from matching what a module has only imported."""
    with log.suppress(ImportError):
        return getattr(vars(importlib.import_module(module)).get(name), "__module__", None) == module
    return False
