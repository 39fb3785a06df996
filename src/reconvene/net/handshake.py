"""The start of every connection.

1. Each end sends a greeting, the caller first: a magic string, its protocol version, and whether
   it uses a token and TLS. The greeting's layout never changes, so any two versions can explain
   themselves.
2. TLS, if both have it.
3. Each end sends a fresh challenge and the name of the service that it means. The caller proves
   that it holds the token, then the listener does. Without a token the key is empty.
"""

import asyncio
import hmac
import secrets
import ssl
import struct
from dataclasses import dataclass, field

from msgspec import Struct

from reconvene.net.channel import Channel
from reconvene.net.errors import ChannelClosed, Refused, Rejected, Unreachable

VERSION = 4  # Raise it with any change to the messages between agents.
DEADLINE = 4.0
MAX_HANDSHAKE_FRAME = 1024

MAGIC = b"reconvene"
_GREETING = struct.Struct(f"!{len(MAGIC)}sH??")


@dataclass(frozen=True)
class Tls:
    """A node's TLS settings for each of the two sides of a connection."""

    caller: ssl.SSLContext
    listener: ssl.SSLContext


@dataclass(frozen=True)
class Credentials:
    """What a node proves itself with: the job's token, TLS, both or neither."""

    token: bytes = field(default=b"", repr=False)
    tls: Tls | None = None

    def sign(self, *parts: bytes) -> bytes:
        """Returns the HMAC of the parts under the token. Each is signed with its length."""
        return hmac.digest(self.token, b"".join(struct.pack("!I", len(p)) + p for p in parts), "sha256")


class Challenge(Struct, frozen=True, tag=True):
    """The first message of each end: the service that it means, and fresh random bytes."""

    service: bytes
    nonce: bytes


class Proof(Struct, frozen=True, tag=True):
    """The answer to a challenge, which only a holder of the token can give."""

    mac: bytes


def refuse_passphrase() -> str:
    """Fails when a key needs a passphrase, for which OpenSSL would otherwise ask on the terminal."""
    raise ssl.SSLError("the key needs a passphrase")


def load_tls(certificate: str, key: str | None, authority: str) -> Tls:
    """Loads settings by which both ends check certificates, but not names, as nodes dial addresses."""

    def context(protocol: int) -> ssl.SSLContext:
        made = ssl.SSLContext(protocol)
        made.minimum_version = ssl.TLSVersion.TLSv1_3
        made.check_hostname = False
        made.verify_mode = ssl.CERT_REQUIRED
        made.load_cert_chain(certificate, key, refuse_passphrase)
        made.load_verify_locations(authority)
        return made

    return Tls(context(ssl.PROTOCOL_TLS_CLIENT), context(ssl.PROTOCOL_TLS_SERVER))


async def shake_hands(channel: Channel, service: bytes, credentials: Credentials, *, calling: bool) -> None:
    """Makes the channel ready for messages, or closes it and raises Unreachable or Rejected."""
    try:
        async with asyncio.timeout(DEADLINE):
            await _greet(channel, credentials, calling)
            if credentials.tls:
                context = credentials.tls.caller if calling else credentials.tls.listener
                await channel.start_tls(context, server_side=not calling)
            await _authenticate(channel, service, credentials, calling)
    except BaseException as error:
        if isinstance(error, Rejected):
            channel.close()  # The peer needs what we sent, to tell its user why.
            raise
        channel.abort()
        if isinstance(error, TimeoutError):
            raise Unreachable(
                f"something owns the port but does not answer as reconvene within {DEADLINE:g} s"
            ) from None
        if isinstance(error, ssl.SSLError):
            raise Rejected(f"TLS failed: {getattr(error, 'verify_message', None) or error.reason}") from None
        if isinstance(error, ChannelClosed | OSError):
            hint = " (does its --tls-ca accept our certificate?)" if credentials.tls else ""
            raise Unreachable(f"whatever owns the port hung up during the handshake{hint}") from None
        raise


async def _greet(channel: Channel, credentials: Credentials, calling: bool) -> None:
    ours = _GREETING.pack(MAGIC, VERSION, bool(credentials.token), bool(credentials.tls))
    if calling:
        channel.write(ours)
    for length in range(1, len(MAGIC) + 1):
        if not MAGIC.startswith(await channel.peek(length)):
            junk = (await channel.read_some())[:24]
            raise Unreachable(f"another program owns the port: it sent {junk!r}")
    _, version, has_token, has_tls = _GREETING.unpack(await channel.read(_GREETING.size))
    if not calling:
        channel.write(ours)
    if version != VERSION:
        raise Rejected(f"it speaks protocol {version} and we speak {VERSION}; install the same reconvene")
    for what, theirs, mine in (("a token", has_token, credentials.token), ("TLS", has_tls, credentials.tls)):
        if theirs != bool(mine):
            raise Rejected(f"it uses {what} and we do not" if theirs else f"we use {what} and it does not")


async def _authenticate(channel: Channel, service: bytes, credentials: Credentials, calling: bool) -> None:
    nonce = secrets.token_bytes(32)
    channel.send(Challenge(service, nonce))
    theirs: Challenge = await channel.receive(Challenge, MAX_HANDSHAKE_FRAME)
    if theirs.service != service:
        raise Refused("another reconvene job owns the port")
    nonces = (nonce, theirs.nonce) if calling else (theirs.nonce, nonce)
    callers_mac = credentials.sign(b"caller", service, *nonces)
    listeners_mac = credentials.sign(b"listener", service, *nonces)
    if calling:
        channel.send(Proof(callers_mac))
    proof: Proof = await channel.receive(Proof, MAX_HANDSHAKE_FRAME)
    is_genuine = hmac.compare_digest(proof.mac, listeners_mac if calling else callers_mac)
    if not calling:
        # A stranger learns that it failed, but gets nothing signed to guess the token from.
        channel.send(Proof(listeners_mac if is_genuine else b""))
    if not is_genuine:
        raise Rejected("its token is not ours")
