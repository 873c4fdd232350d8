"""The stated limits of the Group and Admin services, checked by clients and daemons alike."""

import math

from sheepgroup.errors import InvalidInput

MAX_NAME_BYTES = 255
MAX_HOST_BYTES = 253
MAX_SENTENCE_BYTES = 500
MAX_NOTE_BYTES = 1 << 20
MAX_RPC_BYTES = 4 << 20
MAX_COPIES = 31
MAX_WEIGHT = 1_000_000
MAX_STREAMS_PER_CONNECTION = 4096
MAX_SUBSCRIBERS = 1024
MAX_SUBSCRIBER_BACKLOG_BYTES = 64 << 20
MAX_LOCK_SESSIONS = 4096
MAX_LOCK_REQUESTS_PER_NODE = 16_384


def check_name(kind: str, name: str, *, may_be_empty: bool = False, max_bytes: int = MAX_NAME_BYTES) -> str:
    try:
        size = len(name.encode())
    except UnicodeEncodeError:
        raise InvalidInput(f"A {kind} must be valid UTF-8 text, and {name[:max_bytes]!r} is not.") from None
    if size > max_bytes:
        raise InvalidInput(f"A {kind} may have {max_bytes} bytes at most; this one has {size}.")
    if not name and not may_be_empty:
        raise InvalidInput(f"A {kind} may not be empty.")
    return name


def fit_text(text: str, max_bytes: int = MAX_NAME_BYTES) -> str:
    """As much of the text as fits, as valid UTF-8."""
    return text.encode(errors="replace")[:max_bytes].decode(errors="ignore")


def check_note(payload: bytes) -> bytes:
    if len(payload) > MAX_NOTE_BYTES:
        raise InvalidInput(f"A message may have {MAX_NOTE_BYTES} bytes at most; this one has {len(payload)}.")
    return payload


def check_weight(weight: float) -> float:
    if not (math.isfinite(weight) and 0 <= weight <= MAX_WEIGHT):
        raise InvalidInput(f"A weight is a number from 0 to {MAX_WEIGHT}, not {weight}.")
    return weight
