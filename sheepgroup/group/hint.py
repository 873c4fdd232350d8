"""The driver's note of the last active record. It keeps restored backups from starting on an old log."""

from msgspec import Struct

from sheepgroup.codec import Codec, DecodeError
from sheepgroup.group.log import Log, hash_at
from sheepgroup.group.records import NAMES_IN_A_LINE, Entry, Lineage, Member


class Hint(Struct, frozen=True, array_like=True):
    term: int
    epoch: int
    hash: bytes
    lineage: Lineage
    token_limit: int
    members: tuple[Member, ...]
    """Only the first few, to bound the size. Any of them that has the record can name the rest."""

    def is_beyond(self, last: Entry) -> bool:
        """Whether a start from `last` would fork the history in which this record was active."""
        lineage = last.record.lineage
        if self.lineage[: len(lineage)] != lineage:
            return False  # Another cluster, or a start that was forced without this record.
        return self.lineage != lineage or (self.term >= last.record.term and self.hash != last.hash)

    def was_forced_without(self, last: Entry) -> bool:
        """Whether this record's history left that of `last` by a forced start, and so never had `last`."""
        known = len(last.record.lineage)
        return len(self.lineage) > known and self.lineage[known].term <= last.record.term


_HINTS = Codec[Hint](Hint)


def hint_for(active: Entry) -> bytes:
    record = active.record
    members = record.members[:NAMES_IN_A_LINE]
    return _HINTS.encode(
        Hint(record.term, record.epoch, active.hash, record.lineage, record.token_limit, members)
    )


def unserved_hint(recalled: bytes, log: Log) -> Hint | None:
    """The hint, if it is of the log's cluster and names a record that the log does not show as served."""
    try:
        hint = _HINTS.decode(recalled)
    except DecodeError:
        return None
    if not log.last_term or hint.lineage[:1] != log.entry(log.last_term).record.lineage[:1]:
        return None
    return None if hint.term <= log.served_term and hash_at(log, hint.term) == hint.hash else hint
