"""The driver's output: all hosts' lines, whole, and what their agents say, once."""

import base64
import json
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from reconvene import log
from reconvene.agent.output import Output
from reconvene.agent.streams import Sink, Stream
from reconvene.console import STDERR, STDOUT
from reconvene.errors import UsageError

# How long after one agent another may say the same, and be taken to mean the same.
ECHO = 15.0
_HOROVODS_PREFIX = re.compile(rb"\[(\d+)\]<(stdout|stderr)>:")
_THIS_NODES = re.compile(r"\n  this node's logs: .*|; this is node \d+")

News = dict[str, Any]


class MergedOutput:
    def __init__(self, *, timestamps: bool = False, folder: str | None = None, digits: int = 1) -> None:
        """The options are horovodrun's: a time before each prefix, and a copy of each rank's lines."""
        try:
            os.makedirs(folder, exist_ok=True) if folder else None
        except OSError as error:
            raise UsageError(f"cannot write output in {folder}: {error.strerror}") from None
        self.output = Output()
        self._timestamps = timestamps
        self._folder = folder
        self._digits = digits
        self._files: dict[tuple[bytes, bytes], Sink | None] = {}
        self._said: dict[str, tuple[float, object]] = {}

    def say_once(self, text: str, speaker: object) -> None:
        now, summary = time.monotonic(), _THIS_NODES.sub("", text)
        self._said = {each: said for each, said in self._said.items() if now - said[0] < ECHO}
        if self._said.get(summary, (now, speaker))[1] is speaker:
            self._said[summary] = (now, speaker)
            self.output.say(re.sub(r"; this is node \d+", "", text))

    def decorate(self, line: bytes, source: "Tap") -> bytes:
        if prefix := _HOROVODS_PREFIX.match(line):
            source.file = self._file(prefix[1], prefix[2]) if self._folder else None
            line = time.asctime().encode() + line if self._timestamps else line
        if source.file:
            source.file.write(line)
        return line

    def _file(self, rank: bytes, stream: bytes) -> Sink | None:
        if (rank, stream) not in self._files:
            folder = os.path.join(self._folder or "", f"rank.{int(rank):0{self._digits}}")
            with log.suppress(OSError):  # Opening the file reports it.
                os.makedirs(folder, exist_ok=True)
            self._files[rank, stream] = self.output.open_file(os.path.join(folder, stream.decode()))
        return self._files[rank, stream]


class Tap(Sink):
    """Stands for the console to one stream of one host, and takes the outpost's news out of it."""

    def __init__(self, console: MergedOutput, which: int, mark: bytes, hear: Callable[[News], None]) -> None:
        self.file: Sink | None = None
        self.last_line = b""
        self.stream = Stream(console=self)
        self._console = console
        self._sink = console.output.console[which]
        self._mark = mark
        self._hear = hear
        self._news = b""
        self.mid_line = None

    def write_lines(self, writer: object, data: bytes) -> None:
        shown: list[bytes] = []
        for line in data.splitlines(keepends=True):
            if self._news or line.startswith(self._mark):
                self._news += line
                if line.endswith(b"\n"):
                    news, self._news = self._news.removeprefix(self._mark), b""
                    self._show(shown)
                    with log.suppress(ValueError):  # ssh's own last words have cut it short.
                        self._hear(json.loads(news))
            else:
                self.last_line = line.strip() or self.last_line
                shown.append(self._console.decorate(line, self))
        self._show(shown)
        self.mid_line = None if data.endswith((b"\n", b"\r")) else writer

    def _show(self, lines: list[bytes]) -> None:
        if lines:
            self._sink.write_lines(self, b"".join(lines))
            lines.clear()


def taps(console: MergedOutput, mark: str, hear: Callable[[News], None]) -> dict[int, Tap]:
    return {which: Tap(console, which, mark.encode(), hear) for which in (STDOUT, STDERR)}


def deliver(news: News, mailbox: str, output: Output) -> None:
    path = Path(mailbox, os.path.basename(news["file"]))
    try:
        with path.open("r+b" if news["at"] else "wb") as file:
            file.seek(news["at"])
            file.write(base64.b64decode(news["piece"]))
    except OSError as error:
        output.say(f"cannot write to {path}: {error.strerror}")
