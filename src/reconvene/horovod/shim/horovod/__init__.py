"""Makes `horovod` and every module in it another name for that of `reconvene.horovod`.

`reconvene horovodrun` puts this folder's parent on PYTHONPATH. Nothing is installed under this name.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _AliasImporter:
    """Finds and loads `horovod.x` by importing `reconvene.horovod.x`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("horovod."):
            return None
        if importlib.util.find_spec(f"reconvene.{name}") is None:
            raise ModuleNotFoundError(
                f"No module named {name!r}: reconvene has Horovod's PyTorch parts", name=name
            )
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"reconvene.{module.__name__}")


sys.meta_path.insert(0, _AliasImporter())
sys.modules[__name__] = importlib.import_module("reconvene.horovod")
