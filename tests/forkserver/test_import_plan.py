"""Which statements the leading imports go past."""

import pytest

from reconvene.forkserver.import_plan import ImportPlan

HELPERS = """
    import logging
    from logging import getLogger as real
    def getLogger(name): pass
    def dict(): pass
    class Plain: pass
    class Registered:
        def __init_subclass__(cls): pass
"""
PURE = [
    "import logging\nlogger = logging.getLogger(__name__)",
    "from logging import getLogger as named\nlogger = named(__name__)",
    "import logging as l\nget = l.getLogger\nlogger = get('a')",
    "from accelerate.logging import get_logger\nlogger = get_logger(__name__)",
    "from transformers.utils import logging\nlogger = logging.get_logger(__name__)",
    "from helpers import real, logging\nreal('a'), logging.getLogger('b')",
    "import helpers\nhelpers.real('a')",
    "from helpers import *\nreal('a')",
    "from pathlib import Path\nROOT = (Path(__file__).resolve().parents[1] / 'data').resolve()",
    "import os\nROOT = os.path.dirname(os.path.abspath(__file__))\nNAMES = set('a b'.split())",
    "import torch\n@torch.no_grad()\ndef f(): pass\nclass Net(torch.nn.Module): pass",
    "import dataclasses as d\n@d.dataclass\nclass A:\n    x: int = d.field(default=1)\nclass B(A): pass",
    "class A:\n    @property\n    def x(self): pass\n    @x.setter\n    def x(self, value): pass",
    "import helpers\nclass A(helpers.Plain): pass",
    "import typing\nif typing.TYPE_CHECKING:\n    print()",
]
IMPURE = [
    "import dask\ndask.config.set({})",
    "from dask.config import set\nset({})",
    "from dask.config import *\nset({})",
    "import logging\nfrom dask import *\nlogging.getLogger('a')",
    "import dask\nset = dask.config.set\nset({})",
    "import dask\n[set({}) for set in [dask.config.set]]",
    "import dask\ndask.anything.resolve()",
    "import threading\nthreading.anything.join()",
    "from helpers import getLogger\ngetLogger('a')",
    "import helpers as logging\nlogging.getLogger('a')",
    "from helpers import *\ndict()",
    "def cache(f): pass\n@cache\ndef f(): pass",
    "def setup(): pass\ndef f() -> setup(): pass",
    "import helpers\nclass A(helpers.Registered): pass",
    "import helpers\nclass A(metaclass=helpers.Plain): pass",
    "from os import environ as variables\nMODE = variables['MODE']",
    "TYPE_CHECKING = True\nif TYPE_CHECKING:\n    print()",
]


@pytest.mark.parametrize("code", PURE + IMPURE)
def test_a_call_is_trusted_for_what_it_is_and_not_for_its_name(write, tmp_path, monkeypatch, code):
    write("helpers.py", HELPERS)
    monkeypatch.syspath_prepend(tmp_path)
    plan = ImportPlan(script=str(tmp_path / write("w.py", f"{code}\nimport json")))
    assert ("import json" in plan.statements) == (code in PURE)


def test_a_setting_is_made_before_the_import_that_reads_it(launch, write):
    script = """
        import logging
        import dask
        dask.config.set({"logging": {"distributed": "error"}})
        import distributed
        print(logging.getLogger("distributed").level)
    """
    assert launch(write("w.py", script)).ends_with(0).out == "40\n"
