"""Encrypts and signs bytes with a shared key, by the standard library alone, which has no cipher.

It is encrypt-then-MAC: SHAKE-256 of the key and a nonce is the key stream, and HMAC-SHA256 signs the result.
"""

import hashlib
import hmac
import struct

MAC_SIZE = 32


def sign(key: bytes, *parts: bytes) -> bytes:
    """Returns the HMAC of the parts, each with its length. It also serves to derive one key from another."""
    return hmac.digest(key, b"".join(struct.pack("!I", len(part)) + part for part in parts), "sha256")


class Cipher:
    """Seals and opens messages under one key. No nonce may seal two messages."""

    def __init__(self, key: bytes) -> None:
        self._encrypting = sign(key, b"encrypt")
        self._signing = sign(key, b"sign")

    def seal(self, nonce: bytes, message: bytes) -> bytes:
        """Returns the message encrypted and signed, which makes it MAC_SIZE longer."""
        hidden = self._masked(nonce, message)
        return sign(self._signing, nonce, hidden) + hidden

    def open(self, nonce: bytes, sealed: bytes) -> bytes | None:
        """Returns the message, or None unless it was sealed with this key and nonce."""
        mac, hidden = sealed[:MAC_SIZE], sealed[MAC_SIZE:]
        if not hmac.compare_digest(mac, sign(self._signing, nonce, hidden)):
            return None
        return self._masked(nonce, hidden)

    def _masked(self, nonce: bytes, data: bytes) -> bytes:
        stream = hashlib.shake_256(self._encrypting + nonce).digest(len(data))
        return (int.from_bytes(data) ^ int.from_bytes(stream)).to_bytes(len(data))
