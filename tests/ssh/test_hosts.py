import asyncio
from types import SimpleNamespace

import psutil
import pytest

from reconvene.errors import UsageError
from reconvene.ssh import discovery, hosts, placement
from reconvene.ssh.plan import SizeLimits
from reconvene.ssh.protocol import Progress
from tests.support import until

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


@pytest.mark.parametrize(("encoding", "expected"), [("utf-16", "is UTF-16"), ("latin-1", "is not UTF-8")])
def test_a_hostfile_in_another_encoding_is_refused(tmp_path, encoding, expected):
    (tmp_path / "hosts").write_text("café\n", encoding=encoding)
    with pytest.raises(UsageError, match=expected):
        hosts.of_file(tmp_path / "hosts")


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
    pid_file, deadline = tmp_path / "pid", discovery.subprocesses.deadline

    def once_the_script_runs(process, seconds):
        until(lambda: pid_file.exists() and pid_file.read_text(), "the script to start")
        return deadline(process, seconds)

    monkeypatch.setattr(discovery.subprocesses, "deadline", once_the_script_runs)
    monkeypatch.setattr(discovery, "DEADLINE", 0.1)
    with pytest.raises(UsageError, match=r"did not end within 0\.1 s"):
        asyncio.run(discovery.discover(f"echo $$ > {pid_file}; exec sleep 1000"))
    assert not psutil.pid_exists(int(pid_file.read_text()))


class FakeAgent(SimpleNamespace):
    __eq__, __hash__ = object.__eq__, object.__hash__


def agent(host, slots, first=0, progress=Progress.HOLDS_STATE):
    return FakeAgent(host=host, slots=slots, first_local_rank=first, progress=progress, is_retiring=False)


@pytest.mark.parametrize(
    ("listed", "agents", "most", "expected"),
    [
        ({"a": 2, "b": None, "cooling": 1}, [], None, [("a", 2, 0), ("b", None, 0)]),
        ({"a": 4, "b": 4, "c": 4}, [], 6, [("a", 4, 0), ("b", 2, 0)]),
        ({"a": 4}, [agent("a", 1)], None, [("a", 3, 1)]),
        ({"a": 4}, [agent("a", 2, first=2)], None, [("a", 2, 0)]),
        ({"a": 1}, [agent("a", 2)], None, [("a", 1, 0)]),
        ({"a": 1, "b": 1}, [agent("a", 2), agent("b", 1)], None, []),
        ({"b": 2}, [agent("a", 2)], 2, [("b", 2, 0)]),
    ],
    ids=[
        "all",
        "up to the most",
        "more slots",
        "a gap",
        "fewer, beside the only agent",
        "fewer, once the old agent has gone",
        "a successor",
    ],
)
def test_which_agents_are_started(listed, agents, most, expected):
    assert placement.to_start(listed, agents, SizeLimits(max_slots=most), ["cooling"]) == expected


@pytest.mark.parametrize(
    ("others", "can_go"),
    [([agent("b", 2)], True), ([agent("b", 1)], False), ([agent("b", 2, progress=Progress.JOINED)], False)],
)
def test_an_unlisted_host_goes_only_if_enough_stay_and_one_has_the_state(others, can_go):
    leaver = agent("a", 2)
    found = placement.to_retire({"b": 2}, [leaver, *others], SizeLimits(min_slots=2))
    assert list(found) == [(leaver, can_go)]
