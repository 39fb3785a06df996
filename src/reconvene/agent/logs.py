"""Lays out log files as torchrun does, and decides where each worker's streams go."""

import os
import re
import socket
import string
import tempfile
from dataclasses import dataclass

from reconvene import log
from reconvene.agent.output import Output
from reconvene.agent.streams import Filter, Sink, Stream
from reconvene.config.node import NodeConfig
from reconvene.console import STDERR, STDOUT
from reconvene.errors import UsageError
from reconvene.membership.model import Assignment
from reconvene.spec import JobSpec

_NAMES = {STDOUT: "stdout", STDERR: "stderr"}


class LogFolder:
    """The job's `<log-dir>/<job id>_<random>`. Its path is None when the user wants no files."""

    def __init__(self, config: NodeConfig) -> None:
        self.path: str | None = None
        self.temporary_root: str | None = None
        """The folder that was made because the user has named none."""
        root = config.spec.log_dir or None
        if root == os.devnull:
            return
        try:
            if root is None:
                root = self.temporary_root = tempfile.mkdtemp(prefix="torchelastic_")
            os.makedirs(root, exist_ok=True)
            name = re.sub(r"[^\w.+=@-]", "_", config.rendezvous.policy.job_id, flags=re.ASCII)[:128]
            self.path = os.path.abspath(tempfile.mkdtemp(prefix=f"{name}_", dir=root))
        except OSError as error:
            why = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
            where = root or "the temporary directory"
            raise UsageError(f"cannot write logs in {where}: {why}; choose another --log-dir") from None


def uses_terminal(config: NodeConfig, local_rank: int, which: int) -> bool:
    """Tells whether a worker writes this stream to the terminal itself, for debuggers and progress bars."""
    spec = config.spec
    return os.isatty(which) and not _has_file(spec, local_rank, which) and _is_shown(spec, local_rank)


def _has_file(spec: JobSpec, local_rank: int, streams: int) -> bool:
    return spec.tee.include(local_rank, streams) or spec.redirects.include(local_rank, streams)


def _is_shown(spec: JobSpec, local_rank: int) -> bool:
    return spec.local_ranks_filter is None or local_rank in spec.local_ranks_filter


@dataclass(frozen=True)
class WorkerLogs:
    """One worker's streams, the descriptors that it writes to them with, and its error file."""

    descriptors: dict[int, int]
    stdout: Stream | None
    stderr: Stream | None
    error_file: str


class AttemptLogs:
    """The files and pipes of the workers that were started together."""

    def __init__(self, config: NodeConfig, folder: LogFolder, output: Output, assignment: Assignment) -> None:
        self._config = config
        self._output = output
        self._assignment = assignment
        self._path = folder.path and os.path.join(folder.path, f"attempt_{assignment.restarts}")
        self._streams: list[Stream] = []
        self._files: list[Sink] = []
        self._filters: dict[int, Filter] = {}
        filters = {STDOUT: config.spec.duplicate_stdout_filters, STDERR: config.spec.duplicate_stderr_filters}
        for which, texts in filters.items():
            if texts and (file := self._open(f"filtered_{_NAMES[which]}.log")):
                self._filters[which] = Filter(tuple(map(os.fsencode, texts)), file)

    def of_worker(self, local_rank: int) -> WorkerLogs:
        """Opens a worker's streams. The caller closes the descriptors."""
        streams = {
            which: self._stream(local_rank, which)
            for which in _NAMES
            if not uses_terminal(self._config, local_rank, which)
        }
        has_file = _has_file(self._config.spec, local_rank, STDOUT | STDERR)
        if streams and self._output.one_console and not has_file:
            # One pipe keeps the order between the two, as `2>&1` promises.
            shared = self._pipe(streams[STDERR])
            descriptors = {STDOUT: shared, STDERR: os.dup(shared)}
        else:
            descriptors = {which: self._pipe(stream) for which, stream in streams.items()}
        return WorkerLogs(descriptors, streams.get(STDOUT), streams.get(STDERR), self._error_file(local_rank))

    def close(self) -> None:
        """Closes the pipes and the files, once what is left in the pipes has been written."""
        self._output.retire(self._streams, self._files)

    def _stream(self, local_rank: int, which: int) -> Stream:
        spec = self._config.spec
        teed, has_file = spec.tee.include(local_rank, which), _has_file(spec, local_rank, which)
        shown = (teed or not has_file) and _is_shown(spec, local_rank)
        prefix = string.Template(self._config.prefix_template).safe_substitute(
            role_name=spec.role,
            local_rank=local_rank,
            rank=self._assignment.rank_of(local_rank),
            hostname=socket.gethostname(),
            stream=_NAMES[which],
        )
        return Stream(
            file=self._open(f"{local_rank}/{_NAMES[which]}.log") if has_file else None,
            console=self._output.console[which] if shown else None,
            prefix=os.fsencode(prefix) if teed else b"",
            matching=self._filters.get(which) if teed else None,
        )

    def _pipe(self, stream: Stream) -> int:
        self._streams.append(stream)
        return self._output.pipe_to(stream)

    def _make_path(self, name: str) -> str:
        if not self._path:
            return ""
        path = os.path.join(self._path, name)
        with log.suppress(OSError):  # Whoever opens the file reports it.
            os.makedirs(os.path.dirname(path), exist_ok=True)
        return path

    def _open(self, name: str) -> Sink | None:
        file = self._output.open_file(path) if (path := self._make_path(name)) else None
        if file:
            self._files.append(file)
        return file

    def _error_file(self, local_rank: int) -> str:
        path = self._make_path(f"{local_rank}/error.json")
        # A change of members keeps the attempt's number, and an old error must not pass for a new one.
        with log.suppress(OSError):
            os.rename(path, f"{path}.before_generation_{self._assignment.generation}")
        return path
