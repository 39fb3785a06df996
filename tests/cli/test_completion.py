import os
import shlex
import sys
from pathlib import Path

import pytest

from reconvene.cli.main import main


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("reconvene st", ["status"]),
        ("reconvene h", ["horovodrun"]),
        ("reconvene --v", ["--version"]),
        ("reconvene run --rdzv-e", ["--rdzv-endpoint"]),
        ("reconvene run --pri", ["--print-completion"]),
        ("reconvene status --st", ["--stacks"]),
        ("reconvene run tr", []),
    ],
)
def test_bash_completes_commands_and_flags_and_leaves_files_to_the_shell(launch, typed, offered):
    words = f"COMP_WORDS=({shlex.join(typed.split())}); COMP_CWORD={typed.count(' ')}"
    script = f'eval "$(reconvene completion)"; {words}; _reconvene; echo "${{COMPREPLY[@]}}"'
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    assert launch("-c", script, launcher=["bash"], env={"PATH": path}).ends_with(0).out.split() == offered


@pytest.mark.parametrize(
    "words",
    [["--print-completion", "bash"], ["--print_completion=zsh"], ["--standalone", "--print-c", "bash"]],
)
def test_torchruns_flag_prints_the_same_script(capsys, words):
    assert main(["completion"]) == 0
    script = capsys.readouterr().out
    assert (main(["run", *words]), capsys.readouterr().out) == (0, script)


def test_a_shell_that_the_script_is_not_for_is_refused(capsys):
    assert main(["run", "--print-completion=tcsh"]) == 2
    printed = capsys.readouterr()
    assert not printed.out and "'tcsh'" in printed.err and "bash" in printed.err
