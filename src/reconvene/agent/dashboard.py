"""Serves the live page and the metrics, and stays until each open page has the job's end."""

import asyncio
import os
import secrets
import socket
import stat
import time
import urllib.parse
from collections.abc import Callable
from http import HTTPStatus
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from reconvene import log
from reconvene.agent.event_recorder import EventRecorder
from reconvene.agent.status_server import StatusServer
from reconvene.console import STDERR
from reconvene.diagnosis.snapshot import metrics
from reconvene.net import addresses, http
from reconvene.net.addresses import Endpoint

if TYPE_CHECKING:
    from reconvene.diagnosis.timeline import Timeline

# A page's request for an update is held so long. It needs no timer then, which a hidden tab would slow down.
UPDATE_EVERY = 1.0
# A page counts as open so long after its last request, and at the end the agent waits as long for it.
VIEWER_TIMEOUT = 4.0
POLL = 0.02


class Dashboard:
    """The HTTP server of `--dashboard`. It serves from its creation until `close`."""

    def __init__(
        self,
        listener: socket.socket,
        status: StatusServer,
        recorder: EventRecorder,
        say: Callable[[str], None],
    ) -> None:
        self._status = status
        self._recorder = recorder
        self._secret = secrets.token_hex(24)
        self._viewers: dict[str, float] = {}
        self._has_ended = asyncio.Event()
        self._seconds_lost = 0.0
        host, port = listener.getsockname()[:2]
        self._is_on_loopback = addresses.is_loopback(host)
        address = f"http://{Endpoint(socket.gethostname() if host in ('0.0.0.0', '::') else host, port)}/"
        status.dashboard = shown = f"{address}?token={self._secret}"
        if not _is_private(STDERR):
            shown = f"{address} (`reconvene status` there gives it with its secret)"
        say(f"dashboard on {socket.gethostname()}: {shown}")
        self._server = asyncio.create_task(http.serve(listener, self._respond))

    async def close(self) -> None:
        """Gives the open pages the job's end, and stops once they have said that they have it."""
        self._has_ended.set()
        give_up = time.monotonic() + VIEWER_TIMEOUT
        while time.monotonic() < min(give_up, max(self._viewers.values(), default=0.0)):
            await asyncio.sleep(POLL)
        self._server.cancel()

    async def _respond(self, request: http.Request) -> http.Response:
        from reconvene.diagnosis.page import page  # Slow to load, and seldom needed.

        query = dict(urllib.parse.parse_qsl(request.query))
        if not self._is_meant_for_us(request.host):
            return http.Response(b"call it localhost\n", "text/plain", HTTPStatus.MISDIRECTED_REQUEST)
        if request.path != "/metrics" and not self._is_secret(query.get("token", "")):
            text = b"this needs the address with its secret, which `reconvene status` shows on this host\n"
            return http.Response(text, "text/plain", HTTPStatus.FORBIDDEN)
        match request.path:
            case "/":
                return http.Response(page(self._timeline(secrets.token_hex(8))), "text/html; charset=utf-8")
            case "/timeline.json":
                return http.Response(msgspec.json.encode(await self._update(query)))
            case "/done":
                self._viewers.pop(query.get("viewer", ""), None)
                return http.Response(b"{}")
            case "/metrics":
                return http.Response(self._metrics(), "text/plain; version=0.0.4; charset=utf-8")
        return http.Response(b"try / or /metrics\n", "text/plain", HTTPStatus.NOT_FOUND)

    async def _update(self, query: dict[str, str]) -> "Timeline":
        if not (viewer := query.get("viewer", "")):
            return self._timeline("")
        self._expect(viewer)
        with log.suppress(TimeoutError):
            await asyncio.wait_for(self._has_ended.wait(), UPDATE_EVERY)
        since = 0.0
        with log.suppress(ValueError):
            since = float(query.get("since", ""))
        return self._timeline(viewer, since, query.get("revision", ""))

    def _timeline(self, viewer: str, since: float = 0.0, known_revision: str = "") -> "Timeline":
        from reconvene.diagnosis.timeline import build_timeline

        account, live = self._recorder.at_present()
        # What the present account has revised, the logged one revises again with later figures.
        revision = f"{self._recorder.log.rewrites}-{self._recorder.log.account.revision}-{account.revision}"
        since = since if revision == known_revision else 0.0
        timeline = build_timeline(self._recorder.log.header, account, live, since)
        if viewer and not self._has_ended.is_set():
            self._expect(viewer)
            timeline.revision, timeline.viewer = revision, viewer
        return timeline

    def _expect(self, viewer: str) -> None:
        now = time.monotonic()
        self._viewers = {each: until for each, until in self._viewers.items() if until > now}
        self._viewers[viewer] = now + VIEWER_TIMEOUT

    def _metrics(self) -> bytes:
        # A step is known to have been useful only after it, and Prometheus takes any drop for a reset.
        status = self._status.status()
        self._seconds_lost = max(self._seconds_lost, status.seconds_lost)
        is_running = self._recorder.log.account.is_running
        return metrics(replace(status, seconds_lost=self._seconds_lost), is_running=is_running)

    def _is_secret(self, given: str) -> bool:
        return given.isascii() and secrets.compare_digest(given, self._secret)

    def _is_meant_for_us(self, host: str) -> bool:
        """Tells whether to answer, as a web site can point its own name at loopback and read the answer."""
        if not self._is_on_loopback:
            return True
        with log.suppress(ValueError):
            return addresses.is_loopback(addresses.parse_endpoint(host, 0).host)
        return False


def _is_private(descriptor: int) -> bool:
    """Tells whether only this user sees what is written there. A pipe may end in a scheduler's public log."""
    with log.suppress(OSError):
        status = os.fstat(descriptor)
        is_own_file = stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()
        return os.isatty(descriptor) or (is_own_file and not status.st_mode & (stat.S_IRGRP | stat.S_IROTH))
    return False
