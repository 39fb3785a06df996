import inspect
import json

from reconvene.forkserver import shortcuts
from reconvene.forkserver.patches import Patches


def test_a_frames_module_is_the_same_without_a_search_and_the_shortcut_leaves_no_trace(monkeypatch):
    borrowed = eval("inspect.currentframe()", {"inspect": inspect, "__name__": "json"})
    values = [inspect.currentframe(), borrowed, json.loads, json.loads.__code__]
    original, expected = inspect.getmodule, list(map(inspect.getmodule, values))
    with Patches() as patches:
        shortcuts.take(patches)
        copies = [inspect.getmodule]
        monkeypatch.setattr(inspect, "modulesbyfile", searched := {})
        assert (inspect.getmodule(values[0]), searched) == (expected[0], {})
        monkeypatch.undo()
        assert list(map(inspect.getmodule, values)) == expected
    assert inspect.getmodule is copies[0] is original
