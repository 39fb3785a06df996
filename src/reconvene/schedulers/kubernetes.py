"""What a pod's name and variables say, and what a pod leaves behind."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from reconvene import log

PYTORCHJOB_PORT = 23456
INDEX_VARIABLE = "JOB_COMPLETION_INDEX"
TERMINATION_LOG = "/dev/termination-log"
TERMINATION_LOG_VARIABLE = "RECONVENE_TERMINATION_LOG"
# The kubelet keeps this many bytes, from the end.
MAX_MESSAGE = 4096

_KUBEFLOW_POD = re.compile(r"(?P<job>.+)-(?P<role>master|worker|node-0)-(?P<index>[0-9]+)")


@dataclass(frozen=True)
class Pod:
    """The pod that this process runs in."""

    hostname: str
    index: str = ""
    job: str | None = None
    first_pod: str | None = None
    """The name of a PyTorchJob's first worker, if this is one of its workers."""

    def is_named(self, host: str) -> bool:
        """Tells whether this is the pod's name, which DNS may not know yet, or know with a former address."""
        return host.lower().partition(".")[0] == self.hostname


def pod(variables: Mapping[str, str], hostname: str) -> Pod | None:
    """Returns the pod that this process runs in, or None outside Kubernetes."""
    if "KUBERNETES_SERVICE_HOST" not in variables:
        return None
    match = _KUBEFLOW_POD.fullmatch(hostname)
    if not (match and "PET_NNODES" in variables and "PET_NPROC_PER_NODE" in variables):
        return Pod(hostname, variables.get(INDEX_VARIABLE, "").strip())
    job = match["job"]
    return Pod(hostname, match["index"], job, f"{job}-worker-0" if match["role"] == "worker" else None)


def leave_termination_message(text: str) -> None:
    """Writes why the pod has failed to where the kubelet reads it.

    Too long a text loses its middle: the first line has the cause, and a traceback ends with it.
    """
    path = os.environ.get(TERMINATION_LOG_VARIABLE)
    if not path and "KUBERNETES_SERVICE_HOST" in os.environ and os.path.exists(TERMINATION_LOG):
        path = TERMINATION_LOG
    if not path:
        return
    data = text.encode(errors="replace")
    if len(data) > MAX_MESSAGE:
        start = data.partition(b"\n")[0][: MAX_MESSAGE // 4] + b"\n...\n"
        data = start + data[len(start) - MAX_MESSAGE :]
    # The same text is on standard error.
    with log.suppress(OSError), open(path, "w", encoding="utf-8") as file:
        file.write(data.decode(errors="ignore"))
