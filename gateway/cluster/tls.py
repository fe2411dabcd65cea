"""Mutual TLS from a shared key: every gateway derives the same certificate, and trusts no other."""

import hashlib
import os
import ssl
from datetime import UTC, datetime
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

_NAME = x509.Name.from_rfc4514_string("CN=prefixgate cluster")
_VALID = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)


class Contexts(NamedTuple):
    server: ssl.SSLContext
    client: ssl.SSLContext


def contexts_for(key: str) -> Contexts:
    """Blocks: the derivation is slow, since anyone who connects sees the certificate."""
    secret = key.encode(errors="surrogateescape")
    seed = hashlib.scrypt(secret, salt=b"prefixgate cluster", n=1 << 14, r=8, p=1, dklen=32)
    private = Ed25519PrivateKey.from_private_bytes(seed)
    builder = x509.CertificateBuilder(_NAME, _NAME, private.public_key(), 1, *_VALID)
    certificate = builder.sign(private, None).public_bytes(Encoding.PEM)
    contexts = Contexts(*map(ssl.SSLContext, (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT)))
    with os.fdopen(os.memfd_create("cluster"), "wb", buffering=0) as file:  # ssl reads only files.
        file.write(private.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        file.write(certificate)
        for context in contexts:
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
            context.load_verify_locations(cadata=certificate.decode())
    return contexts
