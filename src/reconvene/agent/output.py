"""Carries workers' output, and the agent's own lines, to the console and to files.

One thread does all the writing, in order. So a slow console never delays a heartbeat, a closed or
full one never reaches a worker, and what the agent says comes after what it has been told to flush.
"""

import asyncio
import os
import queue
import selectors
import threading
import time
from collections.abc import Callable

from reconvene import log
from reconvene.agent.streams import Sink, Stream
from reconvene.console import STDERR, STDOUT
from reconvene.reasons import Reason
from reconvene.text import printable

CHUNK = 1024 * 1024
# Bounds the flush of a pipe that a stray process keeps filling. One read empties a full pipe.
MAX_FLUSH_READS = 4


class Output:
    """The agent's console and log files, and the thread that writes to them."""

    def __init__(self) -> None:
        stderr = Sink(STDERR, "standard error", self._on_error)
        self.one_console = os.path.sameopenfile(STDOUT, STDERR)
        self.console = {
            STDERR: stderr,
            STDOUT: stderr if self.one_console else Sink(STDOUT, "standard output", self._on_error),
        }
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._streams: dict[Stream, int] = {}
        self._selector = selectors.DefaultSelector()
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        self._selector.register(self._woken, selectors.EVENT_READ)
        threading.Thread(target=self._run, name="reconvene-output", daemon=True).start()

    def say(self, text: str, *, on_every_node: str | None = None) -> None:
        """Shows one of the agent's own lines.

        If the text has a part about this node alone, `on_every_node` is the text without it. A console that
        merges several agents' output goes by that, to show the line once.
        """
        self._later(lambda: self._write_line(f"reconvene: {printable(text)}"))

    def say_reason(self, reason: Reason) -> None:
        """Shows what the job's membership has to say."""
        self.say(str(reason))

    def open_file(self, path: str) -> Sink | None:
        """Opens a log file to append to, or says why it cannot."""
        try:
            return Sink(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666), path, self._on_error)
        except OSError as error:
            self.say(f"cannot write to {path}: {error.strerror}; the job continues without it")
            return None

    def pipe_to(self, stream: Stream) -> int:
        """Returns the writing end of a new pipe to the stream. The caller closes it."""
        readable, writable = os.pipe()
        os.set_blocking(readable, False)

        def add() -> None:
            self._streams[stream] = readable
            self._selector.register(readable, selectors.EVENT_READ, stream)

        self._later(add)
        return writable

    def retire(self, streams: list[Stream], files: list[Sink]) -> None:
        """Passes on what is left in these streams, and closes them and the files."""

        def finish() -> None:
            for stream in streams:
                self._flush(stream)
                self._remove(stream)
            for file in files:
                file.close()

        self._later(finish)

    async def flushed(self, *streams: Stream) -> None:
        """Waits until all that was written or said so far is out, which takes as long as the console does."""
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def flush() -> None:
            for stream in streams:
                self._flush(stream)
            with log.suppress(RuntimeError):  # The loop has ended meanwhile.
                loop.call_soon_threadsafe(done.set)

        self._later(flush)
        await done.wait()

    def _later(self, task: Callable[[], object]) -> None:
        self._tasks.put(task)
        with log.suppress(BlockingIOError):
            os.write(self._wake, b".")

    def _run(self) -> None:
        while True:
            due = min((stream.due for stream in self._streams if stream.due), default=None)
            ready = self._selector.select(None if due is None else max(0.0, due - time.monotonic()))
            now = time.monotonic()
            for key, _ in ready:
                if key.data:
                    self._read(key.data)
                else:
                    os.read(self._woken, CHUNK)
            for stream in self._streams:
                if stream.due and stream.due <= now:
                    stream.release()
            while not self._tasks.empty():
                self._tasks.get()()

    def _read(self, stream: Stream) -> bool:
        try:
            data = os.read(self._streams[stream], CHUNK)
        except BlockingIOError as error:
            log.swallowed(error)
            return False
        if data:
            stream.feed(data)
        else:
            self._remove(stream)
        return bool(data)

    def _flush(self, stream: Stream) -> None:
        for _ in range(MAX_FLUSH_READS):
            if stream not in self._streams or not self._read(stream):
                return

    def _remove(self, stream: Stream) -> None:
        if (descriptor := self._streams.pop(stream, None)) is not None:
            self._selector.unregister(descriptor)
            os.close(descriptor)
            stream.end()

    def _write_line(self, line: str) -> None:
        self.console[STDERR].write_lines(self, f"{line}\n".encode(errors="backslashreplace"))

    def _on_error(self, sink: Sink, error: OSError) -> None:
        self.say(f"cannot write to {sink.name}: {error.strerror}; the job continues without it")
