"""A certificate that every rank works out from one secret, so that no key is ever sent."""

import datetime
import hashlib

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from distributed import Security


def security_from(secret: str) -> Security:
    """Returns credentials that are the same for the same secret, as Ed25519 signs without randomness."""
    key = Ed25519PrivateKey.from_private_bytes(hashlib.sha256(f"dask {secret}".encode()).digest())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "reconvene")])
    # Hosts' clocks play no part.
    since, until = datetime.datetime(1970, 1, 2), datetime.datetime(9999, 12, 31)
    signed = x509.CertificateBuilder(name, name, key.public_key(), 1, since, until).sign(key, None)
    pem = serialization.Encoding.PEM
    certificate = signed.public_bytes(pem).decode()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode()
    roles = ("client", "scheduler", "worker")
    return Security(
        require_encryption=True,
        tls_ca_file=certificate,
        **{f"tls_{role}_cert": certificate for role in roles},
        **{f"tls_{role}_key": private for role in roles},
    )
