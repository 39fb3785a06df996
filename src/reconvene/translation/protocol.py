"""The request that the child is given, and its reply."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Translate:
    """Asks what a launcher would start for a command line."""

    launcher: str
    """`accelerate` or `deepspeed`."""
    words: list[str] = field(repr=False)
    """The command line, in which our flags stand among the launcher's."""
    our_flags: dict[str, str]
    """The long name of each of our flags, by that name and by its short one."""
    our_switches: list[str]
    """Those that take no value."""


@dataclass
class Translation:
    """What a launcher would start, in the terms of `reconvene run`."""

    words: list[str] = field(repr=False)
    """The script and its arguments."""
    flags: dict[str, str] = field(repr=False)
    """The flags of `run` that its settings come to, each with its text, by the name of its option."""
    variables: dict[str, str] = field(repr=False)
    """Those that it adds or changes for all workers."""
    host_variables: dict[str, dict[str, str]] = field(default_factory=dict, repr=False)
    """Further ones for each host that it reaches over ssh."""
    is_distributed: bool = True
    """Whether its workers are told their ranks."""
    by_deepspeed: bool = False
    """Whether DeepSpeed's launcher would start the workers, and not torchrun."""
    our_words: list[str] = field(default_factory=list, repr=False)
    """Our flags, as they were typed."""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class NotTranslated:
    """Says why there is no translation."""

    text: str


@dataclass(frozen=True)
class HelpShown:
    """Says that the launcher has printed its help."""


TranslationReply = Translation | NotTranslated | HelpShown
