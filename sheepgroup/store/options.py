"""The [store] table of a configuration file."""

from typing import Annotated

from msgspec import Meta, Struct

_Seconds = Annotated[float, Meta(ge=0, le=366 * 86_400)]
_Bytes = Annotated[int, Meta(ge=0)]
_Rate = Annotated[int, Meta(ge=1024)]


class StoreOptions(Struct, frozen=True, forbid_unknown_fields=True):
    grace_s: _Seconds = 600
    """How long old data waits for an absent node before it is copied elsewhere."""
    recovery_bytes_per_s: _Rate = 64 << 20
    scrub_bytes_per_s: _Rate = 4 << 20
    scrub_every_s: _Seconds = 7 * 86_400
    """The rest between two scrubs; 0 turns them off."""
    tombstone_s: _Seconds = 600
    """How long the record of a delete is kept at least, so that a retried write can be recognised."""
    upload_s: Annotated[float, Meta(ge=1, le=366 * 86_400)] = 3600
    """How long an uploaded file waits for its put."""
    reserve_bytes: _Bytes | None = None
    """Free space that puts leave alone. By default a twentieth of the disk, from 16 MiB to 1 GiB."""
