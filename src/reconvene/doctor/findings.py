"""The results of the checks, as the workers pass them to the command that shows them."""

import enum

from msgspec import Struct

FILE = "findings.json"


class Grade(enum.StrEnum):
    """How serious a finding is. Only an error makes the command fail."""

    OK = enum.auto()
    WARNING = enum.auto()
    ERROR = enum.auto()


class Finding(Struct, frozen=True):
    """One line of the doctor's report: the check's name, what it has found, and how to fix that."""

    subject: str
    grade: Grade
    text: str
    fix: str = ""
