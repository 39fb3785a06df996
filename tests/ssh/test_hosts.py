import asyncio
from types import SimpleNamespace

import psutil
import pytest

from reconvene.errors import UsageError
from reconvene.ssh import discovery, hosts, placement
from reconvene.ssh.protocol import Progress

AS_PEOPLE_WRITE = """\
# The cluster

  a slots=2   # new
b\tslots = 3 max_slots=8
c:4
me@d.example : 1
[fd00::1]:2
fd00::2 slots=2
fd00::3
10.0.0.1
off slots=0
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_hostfile_as_people_write_it(tmp_path, encoding, line_end):
    (tmp_path / "hosts").write_bytes(AS_PEOPLE_WRITE.replace("\n", line_end).encode(encoding))
    assert list(hosts.of_file(tmp_path / "hosts").items()) == [
        *{"a": 2, "b": 3, "c": 4, "me@d.example": 1, "fd00::1": 2, "fd00::2": 2}.items(),
        *{"fd00::3": None, "10.0.0.1": None}.items(),
    ]


def test_a_host_that_is_listed_again_adds_up_in_a_file_but_not_in_a_discovery():
    assert hosts.of_flag("a, b:2,a,b:2,") == {"a": 2, "b": 4}
    assert hosts.of_lines(b"a:2\na:2\n", "", add_up=False) == {"a": 2}


@pytest.mark.parametrize(
    "line",
    [
        "a:two",
        "a b",
        "a:1 slots=1",
        "-oProxyCommand=x",
        "a;reboot",
        "a:-1",
        "[a",
        "a:99999",
        "\xff",
        "a,b",
        "@a",
    ],
)
def test_a_line_that_cannot_be_read_is_quoted_with_its_number(line):
    with pytest.raises(UsageError) as caught:
        hosts.of_lines(f"# ok\r\n\r\n{line}\r\n".encode(), "hosts", add_up=True)
    assert str(caught.value).startswith(f"hosts line 3: cannot read {line!r}")


def test_a_script_that_fails_or_hangs(monkeypatch, tmp_path):
    with pytest.raises(UsageError, match=r"exited with 3: no cloud$"):
        asyncio.run(discovery.discover("echo a; echo no cloud >&2; exit 3"))
    monkeypatch.setattr(discovery, "DEADLINE", 2)
    with pytest.raises(UsageError, match="did not end within 2 s"):
        asyncio.run(discovery.discover(f"echo $$ > {tmp_path}/pid; exec sleep 1000"))
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


class Post(SimpleNamespace):
    __eq__, __hash__ = object.__eq__, object.__hash__


def post(host, slots, first=0, progress=Progress.HOLDS_STATE):
    return Post(host=host, slots=slots, first_local_rank=first, progress=progress, is_retiring=False)


@pytest.mark.parametrize(
    ("listed", "posts", "most", "expected"),
    [
        ({"a": 2, "b": None, "resting": 1}, [], None, [("a", 2, 0), ("b", None, 0)]),
        ({"a": 4, "b": 4, "c": 4}, [], 6, [("a", 4, 0), ("b", 2, 0)]),
        ({"a": 4}, [post("a", 1)], None, [("a", 3, 1)]),
        ({"a": 4}, [post("a", 2, first=2)], None, [("a", 2, 0)]),
        ({"a": 1}, [post("a", 2)], None, [("a", 1, 0)]),
        ({"a": 1, "b": 1}, [post("a", 2), post("b", 1)], None, []),
        ({"b": 2}, [post("a", 2)], 2, [("b", 2, 0)]),
    ],
    ids=[
        "all",
        "up to the most",
        "more slots",
        "a gap",
        "fewer, beside the only agent",
        "fewer, once the old agent has gone",
        "an heir",
    ],
)
def test_which_agents_are_started(listed, posts, most, expected):
    assert placement.openings(listed, posts, placement.Limits(most_slots=most), ["resting"]) == expected


@pytest.mark.parametrize(
    ("others", "can_go"),
    [([post("b", 2)], True), ([post("b", 1)], False), ([post("b", 2, progress=Progress.JOINED)], False)],
)
def test_an_unlisted_host_goes_only_if_enough_stay_and_one_has_the_state(others, can_go):
    leaver = post("a", 2)
    found = placement.to_retire({"b": 2}, [leaver, *others], placement.Limits(least_slots=2))
    assert list(found) == [(leaver, can_go)]
