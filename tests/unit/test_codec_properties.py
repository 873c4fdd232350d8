from contextlib import suppress
from functools import cache
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Struct, structs

from sheepgroup.codec import Codec, DecodeError
from sheepgroup.group.messages import MESSAGES, GroupMessage
from sheepgroup.group.records import Record

seeded = settings(derandomize=True, deadline=None, database=None)
PLAIN = {
    int: st.integers(-(2**63), 2**64 - 1),
    float: st.floats(allow_nan=False),
    bytes: st.binary(max_size=8),
    str: st.text(max_size=8),
}


@cache
def values(kind):
    """Any value of a type, found from its annotations so that a new field or message is covered too."""
    parts = get_args(kind)
    if kind in PLAIN:
        return PLAIN[kind]
    if not parts:
        if kind is not None and issubclass(kind, Struct):
            return st.builds(kind, **{field.name: values(field.type) for field in structs.fields(kind)})
        return st.from_type(kind)
    origin = getattr(kind, "__origin__", None)
    if origin is list or parts[-1] is ...:
        return st.lists(values(parts[0]), max_size=3).map(origin)
    if origin is dict:
        return st.dictionaries(*map(values, parts), max_size=3)
    return st.tuples(*map(values, parts)) if origin is tuple else st.one_of(*map(values, parts))


@settings(seeded, max_examples=200)
@given(values(GroupMessage))
def test_every_message_survives_encoding(message):
    assert MESSAGES.decode(MESSAGES.encode(message)) == message


@seeded
@given(values(Record))
def test_every_record_survives_encoding(record):
    records = Codec(Record)
    assert records.decode(records.encode(record)) == record


@seeded
@given(values(GroupMessage))
def test_a_message_that_is_cut_short_or_too_long_is_refused(message):
    data = MESSAGES.encode(message)
    for broken in (data + b"\0", *(data[:size] for size in range(len(data)))):
        with pytest.raises(DecodeError):
            MESSAGES.decode(broken)


@seeded
@given(values(GroupMessage), st.integers(1, 255))
def test_a_flipped_byte_gives_a_well_typed_message_or_a_decode_error(message, flip):
    data = MESSAGES.encode(message)
    for offset in range(len(data)):
        flipped = bytearray(data)
        flipped[offset] ^= flip
        with suppress(DecodeError):
            assert isinstance(MESSAGES.decode(flipped), GroupMessage)


@settings(seeded, max_examples=300)
@given(st.binary() | st.sampled_from([b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", b"\x81\x90\x00"]))
def test_arbitrary_bytes_give_a_message_or_a_decode_error(data):
    with suppress(DecodeError):
        assert isinstance(MESSAGES.decode(data), GroupMessage)
