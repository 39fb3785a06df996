"""Checks the endpoint's name and port, as this node sees them before any job has formed."""

import socket

from reconvene import log
from reconvene.doctor.findings import Finding, Grade
from reconvene.net import addresses
from reconvene.net.connections import connect
from reconvene.net.credentials import Credentials
from reconvene.net.errors import NetworkError, Refused
from reconvene.net.handshake import shake_hands
from reconvene.net.resolver import Resolver
from reconvene.rendezvous.config import Rendezvous
from reconvene.rendezvous.directory import SERVICE


async def check(rendezvous: Rendezvous) -> list[Finding]:
    """Returns whether the endpoint's name resolves, and whether its port is free or served by reconvene."""
    if not (endpoint := rendezvous.endpoint):
        return []
    here = socket.gethostname()
    is_ours = bool(rendezvous.hosts_endpoint) or addresses.is_own_name(endpoint.host)
    try:
        hosts = await Resolver("localhost" if is_ours else endpoint.host).resolve()
    except NetworkError as error:
        fix = f"give an address, or add {endpoint.host} to DNS or to /etc/hosts on {here}"
        return [Finding("names", Grade.ERROR, f"{here} cannot look up {endpoint.host}: {error}", fix)]
    if not is_ours and all(map(addresses.is_loopback, hosts)):
        text = f"on {here}, {endpoint.host} means loopback, so other machines cannot be part of this job"
        name = Finding("names", Grade.WARNING, text, "give a name or an address that every node can reach")
    elif addresses.parse_ip(endpoint.host):
        name = Finding("names", Grade.OK, "the endpoint is an address, so no name is looked up")
    else:
        found = "itself" if is_ours else ", ".join(hosts)
        name = Finding("names", Grade.OK, f"on {here}, {endpoint.host} is {found}")
    return [name, await _check_port(hosts, endpoint, here)]


async def _check_port(hosts: list[str], endpoint: addresses.Endpoint, here: str) -> Finding:
    try:
        channel = await connect(hosts, endpoint.port)
    except Refused as error:
        log.swallowed(error)
        return Finding("ports", Grade.OK, f"{endpoint} can be reached from {here}, and is free")
    except NetworkError as error:
        fix = f"check that {endpoint.host} is up, and open TCP port {endpoint.port} to {here}"
        return Finding("ports", Grade.ERROR, f"{here} cannot reach {endpoint}: {error}", fix)
    try:
        await shake_hands(channel, SERVICE, Credentials(), calling=True)
    except NetworkError as error:
        return Finding("ports", Grade.ERROR, f"{endpoint}: {error}", "give the endpoint another port")
    channel.abort()
    return Finding("ports", Grade.OK, f"{endpoint} can be reached from {here}, and is served")
