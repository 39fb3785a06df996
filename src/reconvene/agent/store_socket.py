"""Binds the socket of each generation's store, which is handed over so that no one can take its port."""

import importlib.util
import re
import socket

from reconvene import log
from reconvene._compat.torch import releases
from reconvene.config.node import NodeConfig
from reconvene.constants import LOOPBACK
from reconvene.errors import LauncherError, UsageError
from reconvene.forkserver.store import NO_LINGER
from reconvene.membership.model import StoreAddress
from reconvene.net import addresses
from reconvene.net.addresses import Endpoint
from reconvene.spec import Command, CommandKind

MAX_SCRIPT = 4 * 1024 * 1024


class StoreSocket:
    """The bound socket behind MASTER_PORT. Unless `served`, it only holds the port for rank 0."""

    def __init__(self, config: NodeConfig) -> None:
        self.warning = ""
        self.served = config.spec.needs_store and importlib.util.find_spec("torch") is not None
        if self.served:
            releases.require_supported(UsageError)
        self._host = LOOPBACK if config.rendezvous.loopback_only else None
        self._socket: socket.socket | None = None
        self._fixed = False
        if config.master and config.master.port:
            self._take_master_port(config.master, config.command)

    def reserve(self) -> StoreAddress:
        """Binds a port if none is bound, and returns it."""
        try:
            self._socket = self._socket or self._bind(0)
        except OSError as error:
            raise LauncherError(f"cannot open a port for the store: {error.strerror}") from None
        return StoreAddress(self._socket.getsockname()[1], self.served)

    @property
    def listener(self) -> socket.socket:
        """The socket that `reserve` has bound."""
        assert self._socket
        return self._socket

    def release(self) -> None:
        """Gives up a port that the user did not choose, to keep old workers out of the next store."""
        if not self._fixed:
            self.close()

    def close(self) -> None:
        """Gives up the port, whoever chose it."""
        if self._socket:
            self._socket.close()
            self._socket = None

    def _bind(self, port: int) -> socket.socket:
        # Listening lets workers queue up before the store runs. Not listening lets rank 0 bind too.
        bound = addresses.listen(self._host, port) if self.served else addresses.bind(self._host, port)
        # Its connections end with a reset, or each would hold a port for another minute.
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, NO_LINGER)
        return bound

    def _take_master_port(self, master: Endpoint, command: Command) -> None:
        text = _text_of(command)
        if not addresses.is_loopback(master.host) and f"tcp://{master}" in text:
            raise UsageError(
                f"the script hard-codes tcp://{master}, but a one-node job listens on loopback only; "
                f'use init_method="env://", or tcp://127.0.0.1:{master.port}'
            )
        try:
            self._socket, self._fixed = self._bind(master.port), True
        except OSError as error:
            problem = f"cannot use port {master.port} ({error.strerror})"
            if re.search(rf"(tcp://\S*:|MASTER_PORT['\"]\]\s*=\s*['\"]){master.port}\b", text):
                raise UsageError(
                    f'{problem}, which the script hard-codes; use init_method="env://" and leave '
                    "MASTER_PORT alone, or choose another port"
                ) from None
            self.warning = f"{problem}, so MASTER_PORT will be a free one"


def _text_of(command: Command) -> str:
    text = " ".join(command.arguments)
    if command.kind in (CommandKind.SCRIPT, CommandKind.RUN_PATH):
        with log.suppress(OSError), open(command.target, errors="replace") as file:
            text += "\n" + file.read(MAX_SCRIPT)
    return text
