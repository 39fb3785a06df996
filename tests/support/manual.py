"""The pages of the manual, and the code in them."""

import re

from tests.support import ROOT

PAGES = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md")),
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def tutorial_scripts():
    """The tutorial's script as it begins, and after each of its diffs."""
    scripts = blocks("docs/tutorial.md", "python")
    for diff in blocks("docs/tutorial.md", "diff"):
        script = scripts[-1]
        for hunk in diff.split("@@\n"):
            old, new = (
                "".join(f"{line[1:]}\n" for line in hunk.splitlines() if line[:1] != other) for other in "+-"
            )
            assert script.count(old) == 1, old
            script = script.replace(old, new)
        scripts.append(script)
    return scripts


def assert_shows(shown, printed):
    """Each line that the manual shows was printed, but for its host, pids, fractions and `...`."""
    for line in shown.splitlines():
        pattern = re.escape(line).replace(r"\.\.\.", ".*").replace("myhost", r"\S+")
        pattern = re.sub(r"(?<=pid\\ )\d+|\d+\\\.\d+", r"[\\d.]+", pattern)
        assert re.search(f"^{pattern}$", printed, re.MULTILINE), f"{line!r} is not in\n{printed}"
