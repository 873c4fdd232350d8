"""MessagePack for typed values: the one encoding between daemons and on disk."""

from typing import Any

import msgpack
import msgspec


class DecodeError(ValueError):
    """The bytes are not a value of the expected type."""


class Codec[T]:
    """Encodes and decodes one type, which may be a union of tagged structs: `Codec[A | B](A | B)`."""

    def __init__(self, value_type: Any) -> None:
        # msgspec keeps its analysis of a struct, but would analyse a bare union on every call.
        self._box: Any = msgspec.defstruct("Box", [("value", value_type)], array_like=True)

    def encode(self, value: T) -> bytes:
        return msgpack.packb(msgspec.to_builtins(value, builtin_types=(bytes,)))

    def decode(self, data: bytes | bytearray | memoryview) -> T:
        try:
            plain = msgpack.unpackb(data, strict_map_key=False)
            value: T = msgspec.convert((plain,), self._box, builtin_types=(bytes,)).value
        except (ValueError, TypeError, msgpack.UnpackException, msgspec.ValidationError) as error:
            raise DecodeError(str(error) or type(error).__name__) from error
        return value
