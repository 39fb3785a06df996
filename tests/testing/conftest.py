import sys
import textwrap
from xml.etree import ElementTree

import pytest

PREAMBLE = """\
import os, signal, sys, threading, time, warnings
import pytest
from reconvene.testing import on_each_rank

def barrier():
    import torch.distributed
    torch.distributed.barrier()

"""


class Run:
    def __init__(self, job, report):
        self.job = job
        self._report = report

    def ends_with(self, status):
        self.out = self.job.ends_with(status).out
        self._cases = {case.get("name"): case for case in ElementTree.parse(self._report).iter("testcase")}
        return self

    @property
    def outcomes(self):
        verdicts = ("failure", "error", "skipped")
        return {
            name: next((each.get("type", each.tag) for each in case if each.tag in verdicts), "passed")
            for name, case in self._cases.items()
        }

    def __getitem__(self, name):
        """All that is reported of a test."""
        return "\n".join(f"{each.get('message', '')}\n{each.text}" for each in self._cases[name])


@pytest.fixture
def suite(write):
    return lambda text, name="test_it.py": write(name, PREAMBLE + textwrap.dedent(text))


@pytest.fixture
def run_pytest(launch, tmp_path):
    """In a process of its own, as a user would."""
    reports = (tmp_path / f"report{number}.xml" for number in range(99))

    def start(*arguments, python=(), **options):
        report, command = next(reports), (sys.executable, *python, "-m", "pytest")
        flags = (f"--junit-xml={report}", f"--basetemp={report.with_suffix('')}", "-p", "no:cacheprovider")
        return Run(launch(*flags, *arguments, launcher=command, **options), report)

    return start
