"""Reads the flags that say where etcd is, and how to log in to it."""

import ssl
from collections.abc import Mapping
from importlib.util import find_spec

from reconvene.config import values
from reconvene.config.credentials import read_secret, tls_files
from reconvene.errors import UsageError, checked
from reconvene.net.addresses import Endpoint, parse_endpoint
from reconvene.net.handshake import refuse_passphrase
from reconvene.rendezvous.config import Etcd
from reconvene.spec import ETCD_PASSWORD_VARIABLE

BACKENDS = ("etcd", "etcd-v2")
PORT = 2379
MAX_MEMBERS = 16
# torch's two backends spell these differently.
_AUTHORITY, _CERTIFICATE, _KEY = ("ca_cert", "cacert"), ("ssl_cert", "cert"), ("ssl_cert_key", "key")
KEYS = ("protocol", "etcd_prefix", "user", "password", "password_file", *_AUTHORITY, *_CERTIFICATE, *_KEY)


def etcd(endpoints: str, conf: Mapping[str, str], variables: Mapping[str, str]) -> Etcd:
    """Returns etcd's settings, given --rdzv-endpoint and --rdzv-conf."""
    if not find_spec("httpx"):
        raise UsageError("etcd needs httpx: pip install httpx, or install reconvene with its etcd extra")
    members, uses_tls = members_and_tls(endpoints, conf)
    tls = _tls(conf) if uses_tls else None
    if "password_file" in conf:
        password = read_secret("--rdzv-conf password_file", conf["password_file"]).decode(errors="replace")
    else:
        password = conf.get("password") or variables.get(ETCD_PASSWORD_VARIABLE, "")
    if "user" in conf and not password:
        raise UsageError(f"etcd's user needs a password: set {ETCD_PASSWORD_VARIABLE}, or password_file=")
    if password and "user" not in conf:
        raise UsageError("etcd's password needs a user: give --rdzv-conf user=NAME")
    prefix = conf.get("etcd_prefix", Etcd.prefix).rstrip("/")
    return Etcd(members=members, tls=tls, prefix=prefix, user=conf.get("user", ""), password=password)


def members_and_tls(endpoints: str, conf: Mapping[str, str]) -> tuple[tuple[Endpoint, ...], bool]:
    """Returns etcd's members and whether they use TLS, without opening any file."""
    members, schemes = checked(_members, "--rdzv-endpoint", endpoints)
    if "protocol" in conf:
        schemes.add(checked(values.one_of("http", "https"), "--rdzv-conf protocol", conf["protocol"]))
    uses_tls = "https" in schemes or any(key in conf for key in (*_AUTHORITY, *_CERTIFICATE, *_KEY))
    if "http" in schemes and uses_tls:
        raise UsageError("etcd is asked for both with and without TLS; use https for all of its members")
    return members, uses_tls


def _members(text: str) -> tuple[tuple[Endpoint, ...], set[str]]:
    members, schemes = [], set()
    for item in [item for item in text.split(",") if item.strip()] or [""]:
        scheme, _, address = item.strip().rstrip("/").rpartition("://")
        if scheme:
            schemes.add(values.one_of("http", "https")(scheme))
        members.append(parse_endpoint(address, PORT))
    if len(members) > MAX_MEMBERS or not all(member.port for member in members):
        raise ValueError(f"expected up to {MAX_MEMBERS} of HOST[:PORT] with commas between, and no port 0")
    return tuple(dict.fromkeys(members)), schemes


def _tls(conf: Mapping[str, str]) -> ssl.SSLContext:
    authority, certificate, key = (
        conf.get(one) or conf.get(other) for one, other in (_AUTHORITY, _CERTIFICATE, _KEY)
    )
    if key and not certificate:
        raise UsageError("--rdzv-conf ssl_cert_key needs ssl_cert")
    with tls_files({f"--rdzv-conf {name}": conf.get(name) for name in (*_AUTHORITY, *_CERTIFICATE, *_KEY)}):
        context = ssl.create_default_context(cafile=authority)
        if certificate:
            context.load_cert_chain(certificate, key, refuse_passphrase)
        return context
