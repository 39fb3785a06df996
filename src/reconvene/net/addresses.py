"""Parses endpoints as users write them, tells this machine's addresses from others, and binds to them."""

import errno
import ipaddress
import re
import socket

import psutil
from msgspec import Struct

from reconvene import log

_HOST_NAME = re.compile(r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?", re.ASCII)
_ZONE = re.compile(r"[\w.-]{1,15}", re.ASCII)
_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<host>[^:\[\]]*))(?::(?P<port>[^:]*))?")

IP = ipaddress.IPv4Address | ipaddress.IPv6Address


class Endpoint(Struct, frozen=True):
    """A host's name or address, and a TCP port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_ip(host: str) -> IP | None:
    """Returns the IP address that the text spells, without its zone, or None if it spells none."""
    bare, has_zone, zone = host.partition("%")
    if ":" in bare or bare[:1].isdigit():  # Most names stop here, and so stay out of the debug log.
        with log.suppress(ValueError):
            address = ipaddress.ip_address(bare)
            if not has_zone or (address.version == 6 and _ZONE.fullmatch(zone)):
                return getattr(address, "ipv4_mapped", None) or address
    return None


def parse_host(text: str) -> str:
    """Returns a host name or an IP address without brackets. Raises ValueError for any other text."""
    host = text.strip().removeprefix("[").removesuffix("]")
    if not parse_ip(host) and not (len(host) <= 254 and _HOST_NAME.fullmatch(host)):
        raise ValueError("expected a host name or an IP address")
    return host


def parse_port(text: str) -> int:
    """Returns a port's number, which may be 0. Raises ValueError for any other text."""
    if not re.fullmatch(r"[0-9]{1,5}", text.strip()) or int(text) > 65535:
        raise ValueError("the port must be a number from 0 to 65535")
    return int(text)


def parse_endpoint(text: str, default_port: int | None) -> Endpoint:
    """Parses `host`, `host:port`, `[v6]`, `[v6]:port` or a bare IPv6 address. No host means localhost."""
    text = text.strip()
    if parse_ip(text) and text.count(":") > 1:
        text = f"[{text}]"
    if "://" in text or not (match := _HOST_AND_PORT.fullmatch(text)):
        raise ValueError("expected HOST, HOST:PORT or [IPV6]:PORT")
    host = parse_host(match["v6"] or match["host"] or "localhost")
    port = default_port if match["port"] is None else parse_port(match["port"])
    if port is None:
        raise ValueError("expected HOST:PORT, as this backend has no default port")
    return Endpoint(host, port)


def plain(host: str) -> str:
    """Turns a dual-stack socket's `::ffff:1.2.3.4` into `1.2.3.4`, and returns any other host as it is."""
    address = parse_ip(host) if ":" in host else None
    return str(address) if address and address.version == 4 else host


def is_loopback(host: str) -> bool:
    """Tells whether the host is `localhost` or a loopback address. No name is looked up."""
    address = parse_ip(host)
    return address.is_loopback if address else host.lower() == "localhost"


def is_link_local(host: str) -> bool:
    """Tells whether this is an IPv6 address that has a zone or needs one."""
    address = parse_ip(host)
    return address is not None and address.version == 6 and (address.is_link_local or "%" in host)


def is_own_name(host: str) -> bool:
    """Tells whether the host is this machine's name, with or without its domain."""
    own = socket.gethostname().lower()
    return host.lower() in (own, own.partition(".")[0])


def interface_of(host: str) -> str | None:
    """Returns the name of this machine's interface that holds an IP address, if one does."""
    wanted = parse_ip(host)
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            address = parse_ip(entry.address) if entry.family in (socket.AF_INET, socket.AF_INET6) else None
            if wanted and address and (address == wanted or (address.is_loopback and wanted.is_loopback)):
                return name
    return None


def is_local(host: str) -> bool:
    """Tells whether the host is an IP address of this machine, or the wildcard address."""
    address = parse_ip(host)
    return address is not None and (address.is_unspecified or interface_of(host) is not None)


def bind(host: str | None, port: int) -> socket.socket:
    """Returns a bound socket that does not listen yet. No host means every address of both families."""
    if host is None:
        try:
            return _bind(socket.AF_INET6, "::", port)
        except OSError as error:
            if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                raise
        host = "0.0.0.0"
    return _bind(socket.AF_INET6 if ":" in host else socket.AF_INET, host, port)


def listen(host: str | None, port: int) -> socket.socket:
    """Returns a listening socket. No host means every address of both families."""
    listener = bind(host, port)
    try:
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    return listener


def _bind(family: int, host: str, port: int) -> socket.socket:
    bound = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if family == socket.AF_INET6:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        bound.bind((host, port))
    except OSError:
        bound.close()
        raise
    return bound
