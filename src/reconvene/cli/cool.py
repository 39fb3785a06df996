"""`reconvene cool`, which stops the fork servers that `--keep-warm` has kept."""

import os
from collections.abc import Sequence

from reconvene.agent import kept_servers
from reconvene.agent.kept_servers import KeptServer
from reconvene.cli.grammar import Parser
from reconvene.console import say
from reconvene.errors import UsageError
from reconvene.ipc.kept_folder import UnsafeFolder
from reconvene.text import encodable, printable

NOT_FOUND = 1


def main(argv: Sequence[str]) -> int:
    """Stops them, and returns NOT_FOUND if the one that was named is not kept."""
    parser = Parser("reconvene cool", description="Stop the fork servers that --keep-warm has kept.")
    parser.add_argument(
        "script", metavar="SCRIPT", nargs="?", help="only this script's, or the one with a pid"
    )
    wanted = parser.parse_args(argv).script
    try:
        stopped = kept_servers.stop(lambda server: is_meant(server, wanted))
    except UnsafeFolder as error:
        raise UsageError(str(error)) from None
    for server in stopped:
        print(f"stopped the {describe(server)}")
    if not stopped:
        say(printable(f"no fork server is kept{f' for {wanted!r}' if wanted else ''}"))
    return NOT_FOUND if wanted and not stopped else 0


def is_meant(server: KeptServer, wanted: str | None) -> bool:
    """Tells whether a script's name or a pid means this one. None means all."""
    if wanted in (None, str(server.pid)) or not server.offer:
        return wanted in (None, str(server.pid))
    kept = server.offer.kept
    path = os.path.normpath(os.path.join(kept.folder, kept.script))
    return wanted in (kept.script, os.path.basename(path)) or os.path.abspath(wanted or "") == path


def describe(server: KeptServer) -> str:
    """Returns the words that name a kept fork server."""
    if not server.offer:
        return f"fork server that does not answer (pid {server.pid})"
    kept = server.offer.kept
    return printable(encodable(f"fork server for {kept.script} in {kept.folder} (pid {server.pid})"))
