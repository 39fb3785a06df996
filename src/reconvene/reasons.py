"""Why something has happened, as a code with facts, and the words for each code.

Decisions go by the codes. Only what shows a reason to the user turns it into text, so the words below can be
changed freely.
"""

import enum

from msgspec import Struct


class Code(enum.Enum):
    """A kind of reason, with its wording. Calling one with the facts that its wording names makes a Reason."""

    wording: str

    def __new__(cls, wording: str) -> "Code":
        """Numbers the codes, so that the wording is not what agents send."""
        code = object.__new__(cls)
        code._value_, code.wording = len(cls.__members__), wording
        return code

    def __call__(self, *parts: "Reason | None", **facts: object) -> "Reason":
        """Returns a reason of this kind. Its `parts` are further reasons, of which None is left out."""
        texts = {name: f"{fact:g}" if isinstance(fact, float) else str(fact) for name, fact in facts.items()}
        return Reason(self, texts, tuple(filter(None, parts)))

    TEXT = "{text}"
    SEVERAL = "{parts}"

    # How a job ends.
    SUCCEEDED = ""
    WORKER_FAILED = "{failure}{parts}"
    STOPPED_BY_SIGNAL = "stopped by {signal} to {node}"
    AGENT_FAILED = "{node} cannot go on: {error}"

    # What only concerns the node that says it.
    THIS_IS_NODE = "this is node {node_rank}"


class Reason(Struct, frozen=True):
    """A code with its facts. `str` gives the words."""

    code: Code
    facts: dict[str, str] = {}
    parts: tuple["Reason", ...] = ()

    def __str__(self) -> str:
        return self.code.wording.format(parts="; ".join(map(str, self.parts)), **self.facts)

    def has(self, *codes: Code) -> bool:
        """Tells whether this reason, or any part of it, has one of the codes."""
        return self.code in codes or any(part.has(*codes) for part in self.parts)

    def without(self, code: Code) -> "Reason":
        """Returns this reason without its parts of that code."""
        return Reason(self.code, self.facts, tuple(part for part in self.parts if part.code is not code))
