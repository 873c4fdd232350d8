"""Mutual TLS from the cluster key: the key gives a certificate authority, and a certificate names a role."""

import math
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from typing import Self

lazy from cryptography import x509
lazy from cryptography.hazmat.primitives import hashes, serialization
lazy from cryptography.hazmat.primitives.asymmetric import ec
lazy from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey

from sheepgroup.errors import Denied
from sheepgroup.rpc.keys import derive, key_path, read_keys
from sheepgroup.secret_files import check_private

SERVER_NAME = "sheepgroup"
"""The name in every node's certificate: nodes change address, and trust comes from the key."""
EXPORT_AGAIN = "make a new one with `sheepgroup key export`"

_FILES = ("ca.pem", "cert.pem", "key.pem")
# Valid at any date, so that a wrong clock locks no node out. Key holders could make any certificate.
_ALWAYS = datetime(1969, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)


class Role(IntEnum):
    """Each role may do all that the lower ones may. NODE is for holders of the cluster key."""

    READER = 1
    WRITER = 2
    ADMIN = 3
    NODE = 4


@dataclass(frozen=True)
class Credentials:
    """Three PEM texts: whom to trust, our certificate, and its private key."""

    authorities: bytes
    certificate: bytes
    private_key: bytes = field(repr=False)

    @classmethod
    def find(cls) -> Self:
        """The exported certificate in SHEEPGROUP_CERT_DIR if that is set, and otherwise the cluster key."""
        if folder := os.environ.get("SHEEPGROUP_CERT_DIR"):
            return cls.load(Path(folder))
        if folder is not None:
            # Never fall back to the cluster key, which would give all rights to a job meant to have few.
            raise Denied(
                "SHEEPGROUP_CERT_DIR is empty: name a certificate's folder, or unset it to use the key."
            )
        return cls.issue(read_keys(key_path()))

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            credentials = cls(*((folder / name).read_bytes() for name in _FILES))
            check_private(folder / "key.pem")
        except OSError as error:
            raise Denied(f"Cannot read the certificate file {error.filename}: {error.strerror}.") from None
        return credentials

    def check_expiry(self) -> None:
        """Raises `Denied` if the certificate has expired. A damaged one passes."""
        with suppress(ValueError):
            if (expiry := expiry_of(self.certificate)) <= time.time():
                raise expired(expiry) from None

    def files(self) -> dict[str, bytes]:
        """What `load` expects in its folder."""
        return dict(zip(_FILES, (self.authorities, self.certificate, self.private_key), strict=True))

    @classmethod
    def issue(
        cls, keys: tuple[bytes, ...], role: Role = Role.NODE, valid_for: timedelta | None = None
    ) -> Self:
        authorities = {
            f"Sheepgroup {derive(key, 'authority name')[:8].hex()}": ec.derive_private_key(
                # 31 bytes are always below the order of the curve.
                int.from_bytes(derive(key, "authority")[:31]) + 1,
                ec.SECP256R1(),
            )
            for key in keys
        }
        own_key = ec.generate_private_key(ec.SECP256R1())
        expiry = datetime.now(UTC) + valid_for if valid_for is not None else _ALWAYS[1]
        return cls(
            b"".join(_certify(name, key, name, key, _ALWAYS[1]) for name, key in authorities.items()),
            _certify(role.name.lower(), own_key, *next(iter(authorities.items())), expiry),
            own_key.private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            ),
        )


@lru_cache(maxsize=4096)
def expiry_of(certificate: bytes) -> float:
    """The `time.time()` at which it expires; never, for one that a holder of the key has issued to itself."""
    expiry = x509.load_pem_x509_certificate(certificate).not_valid_after_utc
    return math.inf if expiry >= _ALWAYS[1] else expiry.timestamp()


def expired(expiry: float) -> Denied:
    when = datetime.fromtimestamp(expiry, UTC)
    return Denied(f"The certificate expired at {when:%Y-%m-%dT%H:%M:%SZ}; {EXPORT_AGAIN}.")


def _certify(
    subject: str,
    subject_key: EllipticCurvePrivateKey,
    issuer: str,
    issuer_key: EllipticCurvePrivateKey,
    expiry: datetime,
) -> bytes:
    builder = (
        x509.CertificateBuilder()
        .subject_name(x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, subject)]))
        .issuer_name(x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, issuer)]))
        .public_key(subject_key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(_ALWAYS[0])
        .not_valid_after(expiry)
        .add_extension(x509.BasicConstraints(ca=subject == issuer, path_length=None), critical=True)
    )
    if subject == Role.NODE.name.lower():
        # Exported certificates lack the server's name, so that none can pose as a node.
        builder = builder.add_extension(
            x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False
        )
    return builder.sign(issuer_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
