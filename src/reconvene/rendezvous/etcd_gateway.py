"""Calls to etcd's HTTP gateway, on whichever member answers."""

import asyncio
import os
import ssl
from typing import Any

import httpx
import msgspec

from reconvene import log
from reconvene.net import addresses
from reconvene.net.addresses import Endpoint
from reconvene.net.errors import NetworkError, Rejected, Unreachable
from reconvene.net.resolver import Resolver
from reconvene.rendezvous.config import Etcd

CALL_DEADLINE = 2.0
# Checking a password is slow on purpose.
LOGIN_DEADLINE = 10.0
MAX_ANSWER = 8 * 1024 * 1024
# gRPC's status codes.
INVALID_ARGUMENT, PERMISSION_DENIED, FAILED_PRECONDITION, UNAUTHENTICATED = 3, 7, 9, 16

Json = dict[str, Any]


class _Refusal(NetworkError):
    """An error that etcd has answered with, and its gRPC status code."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class EtcdGateway:
    """A connection to one member of etcd, which logs in as needed and moves to the next on an error."""

    def __init__(self, config: Etcd) -> None:
        self._config = config
        self._resolvers = {member: Resolver(member.host) for member in config.members}
        self._members = list(config.members)  # The one that last answered comes first.
        self._addresses: list[str] = []
        self._token = ""
        self._client: httpx.AsyncClient | None = None
        self.own_address = ""  # The address or name of this host, as the connection to etcd shows it.

    async def call(self, path: str, body: Json) -> Json:
        """Posts a request, and returns the answer. Each member is tried once, so it may be carried out twice.

        Raises Rejected if none serves us and one turns our credentials down, and else Unreachable.
        """
        errors: list[NetworkError] = []
        for member in list(self._members):
            try:
                return await self._call_member(member, path, body)
            except NetworkError as error:
                log.swallowed(error)
                errors.append(error)
                await self.close()
                self._members.append(self._members.pop(0))
        if denials := [error for error in errors if isinstance(error, Rejected)]:
            raise denials[0]
        reasons = sorted({str(error) for error in errors})
        raise Unreachable("; ".join(reasons))

    async def close(self) -> None:
        """Closes the connection. The next call opens another."""
        client, self._client = self._client, None
        if client:
            await client.aclose()

    async def _call_member(self, member: Endpoint, path: str, body: Json) -> Json:
        try:
            if self._token or not self._config.user:
                try:
                    return await self._post(member, path, body, CALL_DEADLINE)
                except _Refusal as refusal:
                    # Tokens expire, and lapse when etcd's users change.
                    if not self._token or refusal.code not in (UNAUTHENTICATED, INVALID_ARGUMENT):
                        raise
                    log.swallowed(refusal)
            self._token = ""
            login = {"name": self._config.user, "password": self._config.password}
            self._token = (await self._post(member, "auth/authenticate", login, LOGIN_DEADLINE))["token"]
            return await self._post(member, path, body, CALL_DEADLINE)
        except _Refusal as refusal:
            raise self._explain(refusal) from None

    def _explain(self, refusal: _Refusal) -> NetworkError:
        text = str(refusal).removeprefix("etcdserver: ")
        if "user name is empty" in text:
            return Rejected("it wants a user and password; see --rdzv-conf user=")
        if refusal.code == PERMISSION_DENIED:
            return Rejected(f"user {self._config.user!r} may not read and write under {self._config.prefix}/")
        is_our_mistake = refusal.code in (INVALID_ARGUMENT, FAILED_PRECONDITION)
        return Rejected(text) if is_our_mistake else Unreachable(text)

    async def _post(self, member: Endpoint, path: str, body: Json, deadline: float) -> Json:
        if self._client is None:
            # httpx does not resolve the name, as its lookups would hold up the agent's exit.
            self._addresses = await self._resolvers[member].resolve()
            # Proxy variables are for the outside world, and would hide which address is ours.
            self._client = httpx.AsyncClient(verify=self._config.tls or False, trust_env=False, timeout=None)
        while True:
            try:
                async with asyncio.timeout(deadline):
                    return await self._exchange(self._client, member, path, body)
            except (httpx.HTTPError, OSError) as error:  # TimeoutError is an OSError too.
                del self._addresses[0]
                if not self._addresses:
                    raise _translate(error, deadline) from None
                log.swallowed(error)

    async def _exchange(self, client: httpx.AsyncClient, member: Endpoint, path: str, body: Json) -> Json:
        scheme = "https" if self._config.tls else "http"
        url = f"{scheme}://{Endpoint(self._addresses[0], member.port)}/v3/{path}"
        # A member that is cut off from the others then says so, where it would keep silent.
        headers = {"Host": str(member), "Grpc-Metadata-Hasleader": "true"}
        if self._token:
            headers["Authorization"] = self._token
        names = {"sni_hostname": member.host}
        async with client.stream("POST", url, json=body, headers=headers, extensions=names) as response:
            near = response.extensions["network_stream"].get_extra_info("client_addr")[0]
            data = bytearray()
            async for chunk in response.aiter_bytes():
                data += chunk
                if len(data) > MAX_ANSWER:
                    raise Unreachable(f"its answer is longer than {MAX_ANSWER} bytes")
        answer = _decode(response.status_code, bytes(data))
        self.own_address = member.host if addresses.is_loopback(near) else addresses.plain(near)
        return answer


def _decode(status: int, data: bytes) -> Json:
    try:
        answer = msgspec.json.decode(data)
    except msgspec.DecodeError as other:
        log.swallowed(other)
        answer = None
    match answer:
        case {"code": int(code), "message": str(message)}:
            raise _Refusal(code, message[:300])
        case {"error": {"message": str(message)} as error}:  # A call that streams fails in this form.
            raise _Refusal(error.get("grpc_code") or error.get("code") or 0, message[:300])
        case {"result": {"header": _} as result} | ({"header": _} as result):
            return dict(result)
    if b"CommonName" in data:
        raise Rejected("with users enabled, its gateway takes no client certificate that has a common name")
    if b"HTTP request to an HTTPS server" in data:
        raise Rejected("it speaks TLS; give --rdzv-conf protocol=https")
    raise Unreachable(f"it does not answer as etcd's v3 gateway does (HTTP status {status})")


def _translate(error: BaseException, deadline: float) -> NetworkError:
    if isinstance(error, TimeoutError):
        return Unreachable(f"no answer within {deadline:g} s")
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return Rejected(
                f"its certificate is not trusted ({cause.verify_message}); see --rdzv-conf ca_cert="
            )
        if isinstance(cause, ssl.SSLError) and "CERTIFICATE" in (cause.reason or ""):
            return Rejected("it wants a client certificate from its authority; see --rdzv-conf ssl_cert=")
        if isinstance(cause, ConnectionRefusedError):
            return Unreachable("connection refused")
        is_hang_up = isinstance(cause, ConnectionError | ssl.SSLError)
        if isinstance(cause, OSError) and cause.errno and not is_hang_up:
            return Unreachable(os.strerror(cause.errno).lower())
        cause = cause.__cause__ or cause.__context__
    return Unreachable("it hung up; check --rdzv-conf protocol= and the certificates")
