"""Seals a job's values for etcd, so that whoever lacks its key cannot read, forge or replay one."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import msgspec

from reconvene import log
from reconvene.membership.messages import LeaderKey, StateKey
from reconvene.net.credentials import Credentials
from reconvene.net.handshake import NONCE_SIZE, VERSION
from reconvene.net.sealing import Cipher

T = TypeVar("T", LeaderKey, StateKey)


class KeyVersion(NamedTuple):
    """One write to a key, by etcd's own counts. No other write has the same, even after a deletion."""

    name: str
    created: int = 0  # The revision that created the key. It is 0 while there is none.
    version: int = 0

    def next(self) -> "KeyVersion":
        """Returns the write that follows this one."""
        return self._replace(version=self.version + 1)


def seal(value: LeaderKey | StateKey, place: KeyVersion, credentials: Credentials) -> bytes:
    """Returns what to store: a nonce, and a copy of the value for each key that counts."""
    keys: Sequence[bytes] = credentials.keys
    if isinstance(value, StateKey) and credentials.are_found:
        # The job state that settles the keys is stored before this node learns it.
        keys = credentials.keys_in_run(value.job_state.membership.shares_home, value.job_state.secret)
    nonce, data = secrets.token_bytes(NONCE_SIZE), msgspec.msgpack.encode(value)
    return msgspec.msgpack.encode((nonce, [Cipher(key).seal(_bound(nonce, place), data) for key in keys]))


def unseal(stored: bytes, kind: type[T], place: KeyVersion, credentials: Credentials) -> T | None:
    """Returns the value, or None unless our version has sealed it for this place with a key of ours."""
    with log.suppress(msgspec.DecodeError):
        nonce, copies = msgspec.msgpack.decode(stored, type=tuple[bytes, list[bytes]])
        for cipher in map(Cipher, credentials.keys):
            for copy in copies:
                if data := cipher.open(_bound(nonce, place), copy):
                    return msgspec.msgpack.decode(data, type=kind)
    return None


def _bound(nonce: bytes, place: KeyVersion) -> bytes:
    return msgspec.msgpack.encode((VERSION, nonce, place))
