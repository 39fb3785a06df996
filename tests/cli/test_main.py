import re

import pytest

from reconvene import __version__
from reconvene.cli.main import COMMANDS, main
from tests.support import ROOT


def printed_by(capsys, *argv):
    with pytest.raises(SystemExit) as ended:
        main(list(argv))
    assert ended.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("word", ["-h", "--help", "help"])
def test_the_help_lists_every_command_and_has_the_manuals_usage(capsys, word):
    text = printed_by(capsys, word)
    assert re.findall(r"^    ([a-z]+)", text, re.MULTILINE) == list(COMMANDS)
    usage = [line.strip() for line in text.removeprefix("usage:").partition("\n\n")[0].splitlines()]
    assert "```\n{}\n```".format("\n".join(usage)) in (ROOT / "docs/reference/cli.md").read_text()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_its_own_help(capsys, command):
    assert printed_by(capsys, command, "--help").startswith(f"usage: reconvene {command} ")


def test_the_help_of_run_starts_with_the_few_flags_that_most_jobs_need(capsys):
    _, _, _, first, *others = printed_by(capsys, "run", "--help").split("\n\n")
    assert first.startswith("the flags that most jobs need:") and len(others) > 5
    assert re.findall(r"^  --([a-z-]+)", first, re.MULTILINE) == [
        *("nproc-per-node", "nnodes", "rdzv-backend", "rdzv-endpoint", "max-restarts", "hang-timeout")
    ]


def test_the_version(capsys):
    assert printed_by(capsys, "--version") == f"reconvene {__version__}\n"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", "no command given"),
        ("train.py --lr=1", "did you mean `reconvene run train.py ...`?"),
        ("--nnodes=2 train.py", "did you mean `reconvene run --nnodes=2 ...`?"),
    ],
)
def test_a_missing_command_gets_a_hint(capsys, line, expected):
    assert main(line.split()) == 2
    assert expected in capsys.readouterr().err
