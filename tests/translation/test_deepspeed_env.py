import pytest

from reconvene.errors import UsageError
from reconvene.translation import deepspeed_env


def test_lines_as_people_write_them(write, tmp_path):
    write("first", "A=old\nLIB=/x\n")
    write("second", """
        # A comment.
        export A = a=b  # Another.
        B="two # words"
        C='$LIB'
        PATH=${LIB}/bin:$PATH$UNSET
        EMPTY=
        """)  # fmt: skip
    found = deepspeed_env.read(
        [str(tmp_path / name) for name in ("first", "none", "second")], {"PATH": "/bin"}
    )
    assert found == {
        "A": "a=b",
        "LIB": "/x",
        "B": "two # words",
        "C": "$LIB",
        "PATH": "/x/bin:/bin",
        "EMPTY": "",
    }


@pytest.mark.parametrize("line", ["secret", "A=$(secret)", "A=`secret`", "A=${B:-secret}", "A B=secret"])
def test_a_line_that_needs_a_shell_is_refused_by_its_number(write, tmp_path, line):
    with pytest.raises(UsageError, match="env line 2") as refused:
        deepspeed_env.read([str(tmp_path / write("env", f"A=1\n{line}"))], {})
    assert "secret" not in str(refused.value).replace(str(tmp_path), "")
