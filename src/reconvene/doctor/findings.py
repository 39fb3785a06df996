"""What a check has to say."""

import enum

from msgspec import Struct

FILE = "findings.json"


class Grade(enum.StrEnum):
    OK = enum.auto()
    WARNING = enum.auto()
    ERROR = enum.auto()


class Finding(Struct, frozen=True):
    subject: str
    grade: Grade
    text: str
    mend: str = ""
