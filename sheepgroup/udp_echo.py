"""Datagrams that test a UDP port without opening a session. knet answers them, and the doctor sends them.

    request   "SECHO?", nonce, tag, padding
    reply     "SECHO!", nonce

The tag shows that the request was made with the key. A reply is smaller than its request, so replaying one
under a forged source amplifies nothing.
"""

import hmac
from collections.abc import Sequence

NONCE_BYTES = 16
_REQUEST, _REPLY = b"SECHO?", b"SECHO!"
_TAG_BYTES = 16
_TAG_AT = len(_REQUEST) + NONCE_BYTES


def echo_request(key: bytes, nonce: bytes, size: int = 0) -> bytes:
    """Padded to `size` bytes, if that is more than it needs."""
    return (_REQUEST + nonce + _tag(key, nonce)).ljust(size, b"\0")


def echo_reply(nonce: bytes) -> bytes:
    return _REPLY + nonce


def answer_echo(keys: Sequence[bytes], datagram: bytes) -> bytes | None:
    """The reply, if the datagram is a request that was made with one of the keys."""
    if not datagram.startswith(_REQUEST):
        return None
    nonce, tag = datagram[len(_REQUEST) : _TAG_AT], datagram[_TAG_AT : _TAG_AT + _TAG_BYTES]
    return echo_reply(nonce) if any(hmac.compare_digest(tag, _tag(key, nonce)) for key in keys) else None


def _tag(key: bytes, nonce: bytes) -> bytes:
    return hmac.digest(key, b"echo " + nonce, "sha256")[:_TAG_BYTES]
