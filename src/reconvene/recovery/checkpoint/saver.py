"""The process that saves a node's last commit for its agent, and the settings that a worker leaves for it."""

import functools
import os
import pickle
import socket
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import fsspec
import torch

from reconvene import log
from reconvene.ipc import framing
from reconvene.ipc.worker_protocol import SaveLastCommit, SaveStatus
from reconvene.recovery.checkpoint import stand_ins
from reconvene.recovery.checkpoint.last_commit import Destination, LastCommit
from reconvene.recovery.checkpoint.storage import Storage
from reconvene.recovery.checkpoint.writer import Reporter
from reconvene.recovery.memory.files import NodeFiles
from reconvene.recovery.pickles import signing

MAX_SETTINGS = 128 * 1024


class _Access(NamedTuple):
    """How a worker reaches its folder. The script may have set any of this, and it may hold credentials."""

    url: str
    driver: bytes  # Its class, the options and fsspec's configuration, which may need `import_path` to load.
    import_path: list[str]
    variables: dict[str, str]


def settings(storage: Storage, options: Mapping[str, Any] | None, destination: Destination) -> bytes | None:
    """Returns what a saver needs, or None if no other process could reach the folder as this one does."""
    access = _Access(storage.url, b"", [], {})
    with log.suppress(Exception):
        if not storage.is_local:
            driver = pickle.dumps((type(storage.fs), dict(options or {}), fsspec.config.conf))
            access = _Access(storage.url, driver, list(sys.path), dict(os.environ))
        pickled = pickle.dumps((access, destination, signing.key()))
        if b"__main__" not in access.driver and len(pickled) <= MAX_SETTINGS:
            return pickled
    return None


def serve(descriptor: int) -> None:
    """Takes the agent's order from this socket, carries it out, and tells the agent how that goes."""
    agent = socket.socket(fileno=descriptor)
    agent.setblocking(True)
    order = framing.receive(agent, SaveLastCommit)[0]
    torch.set_num_threads(1)  # It has a thread for each rank, and a fork has lost torch's own.
    access, destination, key = pickle.loads(order.settings.pickled)
    signing.use_key(key)
    storage = replace(_open(access), timeout=order.settings.timeout)
    reporter = Reporter(SaveStatus(str(storage)), functools.partial(_report, agent))
    node = NodeFiles(order.files.by_local_rank, None)
    last = LastCommit(storage, destination, node, reporter, "from the node's memory", order.only_helps)
    stand_ins.provide({treespec for record in last.records() for treespec in record.index.treespecs})
    last.save()
    if order.ends_job:
        last.release()


def _open(access: _Access) -> Storage:
    if not access.driver:
        return Storage.open(access.url)
    os.environ.clear()
    os.environ.update(access.variables)
    own_path, sys.path[:] = list(sys.path), access.import_path
    driver, options, configuration = pickle.loads(access.driver)
    fsspec.config.conf.update(configuration)
    fsspec.register_implementation(access.url.partition(":")[0], driver, clobber=True)
    storage = Storage.open(access.url, options)
    sys.path[:] = own_path
    return storage


def _report(agent: socket.socket, saves: SaveStatus) -> None:
    with log.suppress(OSError):
        framing.send(agent, saves)
