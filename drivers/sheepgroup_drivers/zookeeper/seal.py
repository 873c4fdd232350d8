"""Encrypts and authenticates znode data, so that only the holders of a cluster key can read or make it.

A process encrypts under a random data key. The ciphertext starts with that key, wrapped under each of the
process's cluster keys: so two nodes can read each other if they share any key, as in a rotation.
"""

import functools
import os
from collections.abc import Sequence
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from sheepgroup.codec import DecodeError
from sheepgroup_drivers.cipher import derive_cipher

TAG_BYTES = 16
SEALS_PER_DATA_KEY = 1 << 24
"""Low enough that two random nonces under one key practically never collide."""
_COUNT_BYTES, _NONCE_BYTES, _KEY_BYTES = 2, 12, 32
_WRAPPED_BYTES = _NONCE_BYTES + _KEY_BYTES + TAG_BYTES


class Forged(DecodeError):
    """The data was not written at this place by a holder of a cluster key."""


class UnknownKey(Forged):
    """The data has the form of a seal, but under no key that this node has."""


def _encrypt(cipher: AESGCM, plain: bytes, context: bytes) -> tuple[bytes, bytes]:
    nonce = os.urandom(_NONCE_BYTES)
    return nonce, cipher.encrypt(nonce, plain, context)


def _decrypt(cipher: AESGCM, sealed: bytes | memoryview, context: bytes) -> bytes:
    return cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], context)


class Sealer:
    """What was sealed for one path and purpose opens for no other."""

    def __init__(self, keys: Sequence[bytes], path: str) -> None:
        self._wrappers = [derive_cipher(key, b"zookeeper ", path.encode()) for key in keys]
        self._cipher_of = functools.lru_cache(2048)(self._unwrap)
        self._header, self._seals_left = b"", 0

    def seal(self, purpose: bytes, plain: bytes) -> bytes:
        if not self._seals_left:
            self._header, self._seals_left = self._wrap(os.urandom(_KEY_BYTES)), SEALS_PER_DATA_KEY
        self._seals_left -= 1
        header = self._header
        return b"".join([header, *_encrypt(self._cipher_of(header), plain, header + purpose)])

    def open(self, purpose: bytes, sealed: bytes) -> bytes:
        start = _COUNT_BYTES + int.from_bytes(sealed[:_COUNT_BYTES]) * _WRAPPED_BYTES
        if len(sealed) < start + _NONCE_BYTES + TAG_BYTES:
            raise Forged("It is too short to be sealed.")
        header = sealed[:start]
        try:
            return _decrypt(self._cipher_of(header), memoryview(sealed)[start:], header + purpose)
        except InvalidTag:
            raise Forged("Its seal is broken.") from None

    def _wrap(self, data_key: bytes) -> bytes:
        wrapped = (b"".join(_encrypt(wrapper, data_key, b"")) for wrapper in self._wrappers)
        return len(self._wrappers).to_bytes(_COUNT_BYTES) + b"".join(wrapped)

    def _unwrap(self, header: bytes) -> AESGCM:
        for start in range(_COUNT_BYTES, len(header), _WRAPPED_BYTES):
            for wrapper in self._wrappers:
                with suppress(InvalidTag):
                    return AESGCM(_decrypt(wrapper, header[start : start + _WRAPPED_BYTES], b""))
        raise UnknownKey("It is not sealed under any of this node's keys.")
