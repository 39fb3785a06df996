"""Jobs of scripts/paced.py, their true goodput, and what each view says of them."""

import json
import re

import pytest

from tests.support import SCRIPTS, until
from tests.support.jobs import COMMAND

TWO_POINTS = 0.02
PACE, STALL = 0.1, 3.0  # A step that has taken as long as the second has waited for a node.


def paced(*plans):
    return SCRIPTS / "paced.py", json.dumps(plans)


def steps_in(folder):
    """Each step that rank 0 has made, with the wall clock's times of its start and end."""
    lines = (folder / "steps").read_text().split("\n")[:-1] if (folder / "steps").exists() else []
    return [(int(step), float(began), float(ended)) for step, began, ended in map(str.split, lines)]


def wait_for_step(folder, step, job):
    until(lambda: any(each[0] >= step for each in steps_in(folder)), lambda: f"step {step}\n{job}")


def true_goodput(folder, began, seconds):
    """The share of this period that went to steps which had not been made before, by the script's clock."""
    reached, useful = 0, 0.0
    for step, start, end in steps_in(folder):
        if step > reached and end <= began + seconds:
            reached, useful = step, useful + (end - start if end - start < STALL else PACE)
    return pytest.approx(useful / seconds, abs=TWO_POINTS)


def forget_undone_steps(folder):
    """Keeps each step's last pass. The account goes by that where the first had no commit to show it."""
    last = {each[0]: each for each in steps_in(folder)}
    (folder / "steps").write_text(
        "".join(f"{step} {began} {ended}\n" for step, began, ended in last.values())
    )


def status(launch, **options):
    (job,) = json.loads(launch("status", "--json", launcher=COMMAND, **options).ends_with(0).out)
    return job


def timeline_in(text):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', text)[1])


def report(launch, *words, **options):
    """The data in the page that `reconvene report` makes."""
    return timeline_in(launch("report", *words, "-o", "-", launcher=COMMAND, **options).ends_with(0).out)


def check_report(folder, timeline):
    """Its goodput is true, and its spans follow each other and add up to its sums and its run time."""
    overview, spans = timeline["overview"], timeline["spans"]
    assert overview["goodput"] == true_goodput(folder, timeline["header"]["began"], overview["seconds"]), (
        overview
    )
    assert [span[0] for span in spans] == [0, *(span[1] for span in spans[:-1])]
    assert spans[-1][1] == pytest.approx(overview["seconds"], abs=0.01)
    assert sum(overview["time"].values()) == pytest.approx(overview["seconds"], abs=0.01)
    for kind, seconds in overview["time"].items():
        assert sum(span[2].get(kind, 0) for span in spans) == pytest.approx(seconds, abs=0.01)
    return overview
