"""The cipher that the drivers seal with."""

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF


def derive_cipher(key: bytes, *purpose: bytes) -> AESGCM:
    """AES-256-GCM under a key that serves this purpose alone."""
    return AESGCM(HKDF(SHA256(), 32, None, b"".join([b"sheepgroup ", *purpose])).derive(key))
