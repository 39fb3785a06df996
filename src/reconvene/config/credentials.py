"""Reads the job's token and its TLS files, or finds keys for a job that has neither."""

import codecs
import contextlib
import os
import ssl
from collections.abc import Iterator, Mapping

from reconvene.config import script_digest
from reconvene.config.home_key import home_key
from reconvene.constants import DEFAULT_JOB_ID
from reconvene.errors import UsageError
from reconvene.net.credentials import Credentials, Tls
from reconvene.net.handshake import load_tls
from reconvene.net.sealing import sign
from reconvene.spec import TOKEN_VARIABLE, JobSpec

MAX_SECRET = 4096


def credentials(spec: JobSpec, variables: Mapping[str, str]) -> Credentials:
    """Returns the token, from its file or its variable, and the TLS settings."""
    if spec.token_file:
        token = read_secret("--token-file", spec.token_file)
    else:
        token = os.fsencode(variables.get(TOKEN_VARIABLE, "")).strip()
    return Credentials(token, _tls(spec.tls_cert, spec.tls_key, spec.tls_ca))


def with_keys(given: Credentials, spec: JobSpec, warnings: list[str], *, on_etcd: bool) -> Credentials:
    """Returns the credentials for a job of several nodes, with the keys that this node finds if it needs any.

    Certificates take the place of a key, except for what the job keeps in etcd. Raises UsageError if there
    is no key to be found.
    """
    if given.token or (given.tls and not on_etcd):
        return given
    job_id = os.fsencode(spec.policy.job_id or DEFAULT_JOB_ID)
    home = home_key(warnings)
    script = script_digest.of_command(spec.command).encode()
    if not (home or script):
        raise UsageError(
            "there is no key for this job in your home, and no script to make one from; "
            f"give the job's token in {TOKEN_VARIABLE} or with --token-file"
        )
    return Credentials(
        tls=given.tls,
        home_key=home and sign(home, b"home", job_id),
        script_key=script and sign(script, b"script", job_id),
    )


def read_secret(source: str, path: str) -> bytes:
    """Returns a file's secret, without the byte order mark and white space that an editor adds."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_SECRET + 1)
    except OSError as error:
        raise UsageError(f"cannot read {source} {path}: {error.strerror}") from None
    if len(data) > MAX_SECRET:
        raise UsageError(f"{source} {path} is longer than {MAX_SECRET} bytes")
    # A token may be any bytes, so it is not decoded. But nodes would disagree if one had it in UTF-16.
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UsageError(f"{source} {path} is UTF-16; save it as UTF-8")
    if secret := data.removeprefix(codecs.BOM_UTF8).strip():
        return secret
    raise UsageError(f"{source} {path} is empty")


def _tls(certificate: str | None, key: str | None, authority: str | None) -> Tls | None:
    if not (certificate or key or authority):
        return None
    if not (certificate and authority):
        raise UsageError("TLS needs both --tls-cert and --tls-ca")
    with tls_files({"--tls-cert": certificate, "--tls-key": key, "--tls-ca": authority}):
        return load_tls(certificate, key, authority)


@contextlib.contextmanager
def tls_files(files: Mapping[str, str | None]) -> Iterator[None]:
    """Turns errors in loading these files into UsageError. The keys are the flags that name them."""
    for flag, path in files.items():
        if path and (os.path.isdir(path) or not os.access(path, os.R_OK)):
            raise UsageError(f"cannot read {flag} {path}")
    try:
        yield
    except ssl.SSLError as error:
        named = ", ".join(f"{flag} {path}" for flag, path in files.items() if path)
        why = getattr(error, "reason", None) or error.args[-1]
        raise UsageError(f"expected PEM certificates and the matching key in {named} ({why})") from None
