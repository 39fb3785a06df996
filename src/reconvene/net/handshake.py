"""The start of every connection.

1. Each end sends a greeting, the caller first: a magic string, its protocol version, and whether
   it uses a token and TLS. The greeting's layout never changes, so any two versions can explain
   themselves.
2. TLS, if both have it.
3. The caller names the service that it means, and each end sends a fresh challenge.
4. The caller answers with each of its keys. The listener answers with the strongest that both have.
5. From then on, each direction's frames are sealed under a key made from that one and the challenges.
"""

import asyncio
import hmac
import secrets
import ssl
import struct
from typing import Annotated

from msgspec import Meta, Struct

from reconvene.net.channel import Channel
from reconvene.net.credentials import MAX_KEYS, OTHER_KEY, Credentials, Tls
from reconvene.net.errors import ChannelClosed, Refused, Rejected, Unreachable
from reconvene.net.sealing import sign

VERSION = 9  # Raise it with any change to the messages between agents.
DEADLINE = 4.0
MAX_HANDSHAKE_FRAME = 1024
NONCE_SIZE = 32

MAGIC = b"reconvene"
_GREETING = struct.Struct(f"!{len(MAGIC)}sH??")


class Challenge(Struct, frozen=True, tag=True):
    """The first message of each end: the service that it means, and fresh random bytes."""

    service: bytes
    nonce: bytes


class Proof(Struct, frozen=True, tag=True):
    """Answers to the challenges, each of which only a holder of one key can give."""

    macs: Annotated[tuple[bytes, ...], Meta(max_length=MAX_KEYS)]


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
            await (_prove_as_caller if calling else _prove_as_listener)(channel, service, credentials)
    except BaseException as error:
        if isinstance(error, Rejected | Refused):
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


async def _prove_as_caller(channel: Channel, service: bytes, credentials: Credentials) -> None:
    channel.send(ours := Challenge(service, secrets.token_bytes(NONCE_SIZE)))
    theirs: Challenge = await channel.receive(Challenge, MAX_HANDSHAKE_FRAME)
    if theirs.service != service:
        raise Refused("another reconvene job owns the port")
    exchange = (service, ours.nonce, theirs.nonce)
    channel.send(Proof(tuple(sign(key, b"caller", *exchange) for key in credentials.keys)))
    proof: Proof = await channel.receive(Proof, MAX_HANDSHAKE_FRAME)
    if (key := _proved_key(proof, credentials, b"listener", *exchange)) is None:
        raise _rejection(credentials)
    channel.seal(
        key, sending=sign(key, b"to listener", *exchange), receiving=sign(key, b"to caller", *exchange)
    )


async def _prove_as_listener(channel: Channel, service: bytes, credentials: Credentials) -> None:
    """Tells a stranger that it has failed, but gives it nothing to guess a key or the job's id from."""
    theirs: Challenge = await channel.receive(Challenge, MAX_HANDSHAKE_FRAME)
    is_meant = hmac.compare_digest(theirs.service, service)
    channel.send(ours := Challenge(service if is_meant else b"", secrets.token_bytes(NONCE_SIZE)))
    if not is_meant:
        raise Refused("it means another reconvene job")
    exchange = (service, theirs.nonce, ours.nonce)
    proof: Proof = await channel.receive(Proof, MAX_HANDSHAKE_FRAME)
    if (key := _proved_key(proof, credentials, b"caller", *exchange)) is None:
        channel.send(Proof(()))
        raise _rejection(credentials)
    channel.send(Proof((sign(key, b"listener", *exchange),)))
    channel.seal(
        key, sending=sign(key, b"to caller", *exchange), receiving=sign(key, b"to listener", *exchange)
    )


def _proved_key(proof: Proof, credentials: Credentials, *signed: bytes) -> bytes | None:
    """Returns the strongest of our keys that the other end has too."""
    for key in credentials.keys:
        if any(hmac.compare_digest(mac, sign(key, *signed)) for mac in proof.macs):
            return key
    return None


def _rejection(credentials: Credentials) -> Rejected:
    return Rejected("its token is not ours" if credentials.token else OTHER_KEY)
