"""`reconvene serve`, which is the rendezvous endpoint of any number of jobs."""

import asyncio
import errno
from collections.abc import Sequence

from reconvene.cli.grammar import Parser
from reconvene.config.rendezvous import C10D_PORT
from reconvene.console import say
from reconvene.errors import UsageError, checked
from reconvene.net import addresses
from reconvene.net.connections import allow_many_connections
from reconvene.rendezvous.server import serve_directory


def main(argv: Sequence[str]) -> int:
    """Serves the directory until a signal stops it."""
    parser = Parser(
        prog="reconvene serve",
        description="Be the --rdzv-endpoint of any number of jobs. It only tells nodes where their job is.",
    )
    parser.add_argument("--host", help="the address to listen on (default: all)")
    parser.add_argument("--port", default=str(C10D_PORT), help="0 for a free one (default: %(default)s)")
    options = parser.parse_args(argv)
    port = checked(addresses.parse_port, "--port", options.port)
    host = None if options.host is None else checked(addresses.parse_host, "--host", options.host)
    try:
        listener = addresses.listen(host, port)
    except OSError as error:
        where = addresses.Endpoint(host, port) if host else f"port {port}"
        text = f"cannot listen on {where}: {error.strerror}"
        if error.errno == errno.EADDRINUSE:
            text += "; an agent on this host serves it unless it has --rdzv-conf=is_host=0"
        raise UsageError(text) from None

    def announce() -> None:
        address, port = listener.getsockname()[:2]
        where = addresses.Endpoint(address, port) if host else f"port {port}"
        say(f"serving the rendezvous endpoint on {where}")

    allow_many_connections()
    with listener:
        asyncio.run(serve_directory(listener, announce))
    return 0
