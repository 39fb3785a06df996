"""The driver's console, which shows all hosts' lines whole, and what all their agents say only once."""

import os
import re
import time
from collections.abc import Callable

from reconvene import log
from reconvene.agent.output import Output
from reconvene.agent.streams import Sink, Stream
from reconvene.errors import UsageError
from reconvene.ipc import framing
from reconvene.ssh.plan import DriverPlan
from reconvene.ssh.protocol import FromRemote, RemoteLine

# For so many seconds after one agent has said something, the same from another counts as a duplicate.
DUPLICATE_WINDOW = 15.0
# The prefix of a worker's lines under `horovodrun`, and the pattern that finds it.
HOROVOD_PREFIX = "[${rank}]<${stream}>:"
_HOROVOD_PREFIX = re.compile(rb"\[(\d+)\]<(stdout|stderr)>:")


class MergedOutput:
    """The console and the files that all remote agents share."""

    def __init__(self, plan: DriverPlan) -> None:
        if plan.output_folder:
            try:
                os.makedirs(plan.output_folder, exist_ok=True)
            except OSError as error:
                raise UsageError(f"cannot write output in {plan.output_folder}: {error.strerror}") from None
        self.output = Output()
        self.plan = plan
        self._files: dict[tuple[bytes, bytes], Sink | None] = {}
        self._said: dict[str, tuple[float, object]] = {}

    def say_once(self, line: RemoteLine, speaker: object) -> None:
        """Shows an agent's line, unless another agent has just said the same."""
        now = time.monotonic()
        self._said = {text: said for text, said in self._said.items() if now - said[0] < DUPLICATE_WINDOW}
        _, first_speaker = self._said.get(line.on_every_node, (now, speaker))
        if first_speaker is speaker:
            self._said[line.on_every_node] = (now, speaker)
            self.output.say(line.text)

    def file_of(self, rank: bytes, stream: bytes) -> Sink | None:
        """Returns the file that gets a copy of one stream of a rank, if there is to be one."""
        if self.plan.output_folder and (rank, stream) not in self._files:
            folder = os.path.join(self.plan.output_folder, f"rank.{int(rank):0{self.plan.rank_digits}}")
            with log.suppress(OSError):  # Opening the file reports it.
                os.makedirs(folder, exist_ok=True)
            self._files[rank, stream] = self.output.open_file(os.path.join(folder, stream.decode()))
        return self._files.get((rank, stream))


class Demultiplexer(Sink):
    """Splits one stream of one host into the agent's messages, and lines for the console."""

    def __init__(
        self, console: MergedOutput, which: int, marker: str, on_message: Callable[[FromRemote], None]
    ) -> None:
        self.stream = Stream(console=self)
        self.last_line = b""
        self.mid_line = None
        self._console = console
        self._sink = console.output.console[which]
        self._marker = marker.encode()
        self._on_message = on_message
        self._message = b""
        self._file: Sink | None = None

    def write_lines(self, writer: object, data: bytes) -> None:
        """Passes on lines and messages, in the order in which they came."""
        shown: list[bytes] = []
        for line in data.splitlines(keepends=True):
            if self._message or line.startswith(self._marker):
                self._message += line
                if line.endswith(b"\n"):
                    body, self._message = self._message.removeprefix(self._marker), b""
                    self._show(shown)
                    with log.suppress(ValueError):  # An error message of ssh's has cut the line short.
                        self._on_message(framing.decode(body, FromRemote))
            else:
                self.last_line = line.strip() or self.last_line
                shown.append(self._stamp_and_copy(line))
        self._show(shown)
        self.mid_line = None if data.endswith((b"\n", b"\r")) else writer

    def _stamp_and_copy(self, line: bytes) -> bytes:
        """Adds the time, and copies the line to its rank's file. One without a prefix continues the last."""
        if prefix := _HOROVOD_PREFIX.match(line):
            self._file = self._console.file_of(prefix[1], prefix[2])
            if self._console.plan.timestamps:
                line = time.asctime().encode() + line
        if self._file:
            self._file.write(line)
        return line

    def _show(self, lines: list[bytes]) -> None:
        if lines:
            self._sink.write_lines(self, b"".join(lines))
            lines.clear()
