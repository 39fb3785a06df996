import asyncio
import contextlib
import subprocess
import sys

import pytest

from reconvene.net import http


async def echo(request):
    return http.Response(f"{request.host} {request.path}".encode(), "text/plain")


def ask(sent):
    """Returns all that a server on loopback answers, and checks that it has raised nothing."""

    async def main():
        errors, reply = [], b""
        asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
        listener = http.listen("127.0.0.1", 0, "test")
        server = asyncio.create_task(http.serve(listener, echo))
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
            writer.write(sent)
            reply = await reader.read()
        server.cancel()
        await asyncio.wait([server])
        assert errors == []
        return reply

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("sent", "body"),
    [
        (b"GET /metrics?a=b HTTP/1.1\r\nhOsT:  localhost:80\r\n\r\n", b"localhost:80 /metrics"),
        (b"OPTIONS / HTTP/1.0\r\n\r\n", b" /"),
        (b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n", b"a /"),
        (b"CONNECT a:1 HTTP/1.1\r\nHost: a\r\n\r\n", b"a a:1"),
        (b"GET / HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n", b"a /"),
        # The dashboard must not go by a host that is in doubt.
        (b"GET / HTTP/1.1\r\nHost: localhost\r\nHost: other\r\n\r\n", b" "),
        (b"GET / HTTP/1.1\r\n\r\n", b" "),
        (b"\xff nonsense\r\n\r\n", b" "),
    ],
)
def test_any_request_is_answered_and_a_malformed_one_has_no_host_or_path(sent, body):
    head, _, answered = ask(sent).partition(b"\r\n\r\n")
    status, *headers = head.decode().split("\r\n")
    assert (status, answered) == ("HTTP/1.1 200 OK", body)
    assert {f"Content-Length: {len(body)}", "Content-Type: text/plain", "Connection: close"} <= set(headers)


def test_head_gets_the_length_without_the_body():
    reply = ask(b"HEAD / HTTP/1.1\r\nHost: a\r\n\r\n")
    assert b"Content-Length: 3\r\n" in reply and reply.endswith(b"\r\n\r\n")


def test_a_request_that_is_too_large_or_too_slow_gets_no_answer(monkeypatch):
    assert ask(b"GET / HTTP/1.1\r\nHost: " + b"a" * http.MAX_REQUEST + b"\r\n\r\n") == b""
    monkeypatch.setattr(http, "DEADLINE", 0.01)
    assert ask(b"GET / HTTP/1.1\r\n") == b""


def test_the_parser_is_not_loaded_before_a_request():
    code = "import sys, reconvene.net.http; sys.exit('h11' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
