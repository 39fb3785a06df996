"""Signs the pickles that ranks and savers send each other, and checks the signature before it loads one.

Under an agent the key is the job's, and under another launcher it comes from RECONVENE_TOKEN. Without either,
ranks share at most their script, so the key comes from that. But they may run different scripts. So then, and
only then, a pickle with another signature is not refused outright: it is verified as a checkpoint's is.
"""

import contextlib
import functools
import hmac
import os
import pickle
import secrets
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from reconvene import log
from reconvene.forkserver.modules import is_installed
from reconvene.recovery.errors import RecoveryError
from reconvene.recovery.pickles import verifier
from reconvene.recovery.pickles.allowlist import Allowlist
from reconvene.recovery.pickles.opcodes import MalformedPickle
from reconvene.spec import TOKEN_VARIABLE
from reconvene.worker.client import has_agent

_DIGEST = "sha256"
_SIGNATURE_SIZE = 32
_UNSIGNED = "a message between the ranks is not signed with"


class Unauthenticated(RecoveryError):
    """A message is not signed with the job's key."""


@dataclass(frozen=True)
class SigningKey:
    """The secret that this process signs with."""

    secret: bytes = field(repr=False)
    is_the_jobs: bool  # Whether every rank is known to have it.


_key: SigningKey | None = None
_has_unsigned_peers = False
_own_modules: set[str] = set()


def use_secret(secret: str) -> None:
    """Signs with a key that is derived from this secret, which all ranks have."""
    use_key(SigningKey(_derive(secret.encode(errors="surrogateescape")), True))


def use_key(given: SigningKey) -> None:
    """Signs as the process does whose `key` this is."""
    global _key
    _key = given


def key() -> SigningKey:
    """Returns the key that was given to this process, or else one from the token or the script."""
    if _key is None:
        if token := os.environ.get(TOKEN_VARIABLE, "").strip():
            use_secret(token)
        else:
            use_key(SigningKey(_derive(_script() or secrets.token_bytes()), False))
    assert _key
    return _key


def dumps(value: object) -> bytes:
    """Returns a value's pickle with its signature."""
    return sign(pickle.dumps(value))


def sign(pickled: bytes) -> bytes:
    """Returns a pickle with its signature, for `loads`."""
    return hmac.digest(key().secret, pickled, _DIGEST) + pickled


def loads(message: bytes | bytearray | memoryview) -> Any:
    """Returns the value in a signed pickle. Raises Unauthenticated, and runs nothing, if that is forged."""
    global _has_unsigned_peers
    view, ours = memoryview(message), key()
    signature, pickled = view[:_SIGNATURE_SIZE], view[_SIGNATURE_SIZE:]
    if not hmac.compare_digest(signature, hmac.digest(ours.secret, pickled, _DIGEST)):
        if ours.is_the_jobs:
            raise Unauthenticated(
                f"{_UNSIGNED} the job's key, and was not read; someone else has sent or changed it, or the "
                f"ranks have different values of {TOKEN_VARIABLE}"
            )
        with _verified(bytes(pickled)):
            _has_unsigned_peers = True
            return pickle.loads(pickled)
    return pickle.loads(pickled)


def has_unsigned_peers() -> bool:
    """Tells whether a message was loaded for being harmless. Pickles that it held are not known to be."""
    return _has_unsigned_peers


def loading_nested(pickled: bytes) -> contextlib.AbstractContextManager[None]:
    """Returns the block in which to load a pickle that may have come inside an unsigned message."""
    return _verified(pickled) if _has_unsigned_peers else contextlib.nullcontext()


def count_as_own(module: str) -> None:
    """Accepts the classes of this module's package in unsigned messages, although it may be installed."""
    _own_modules.add(module)


@contextlib.contextmanager
def _verified(pickled: bytes) -> Iterator[None]:
    """Raises Unauthenticated unless this pickle, which the block loads, is harmless."""
    counts = map(len, (sys.modules, _own_modules, torch.serialization.get_safe_globals()))
    try:
        with verifier.verify(pickled, _allowlist(*counts)):
            yield
    except MalformedPickle as error:
        raise Unauthenticated(f"{_UNSIGNED} this rank's key, and was not read, as {error}") from None
    except verifier.UnsafePickle as error:
        remedy = "call rc.init()" if has_agent() else f"give all of them the same {TOKEN_VARIABLE}"
        raise Unauthenticated(
            f"{_UNSIGNED} this rank's key, and was not read, as its pickle uses {error}; if the ranks run "
            f"different scripts or an installed one, {remedy}"
        ) from None


@functools.lru_cache(1)
def _allowlist(*_counts: int) -> Allowlist:
    """Returns the present allowlist, which is made anew once more is imported or registered."""
    return Allowlist(*_own_modules, has_messages=True)


def _derive(secret: bytes) -> bytes:
    """Keeps this key apart from whatever else is made of the same secret."""
    return hmac.digest(secret, b"reconvene pickles", _DIGEST)


def _script() -> bytes:
    """Returns the main program's text, unless anyone could install that."""
    path = getattr(sys.modules["__main__"], "__file__", None)
    if path and not is_installed(path):
        with log.suppress(OSError):
            return Path(path).read_bytes()
    return b""
