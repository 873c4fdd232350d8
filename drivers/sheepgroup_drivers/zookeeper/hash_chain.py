"""Detects a server that repeats, omits or reorders the queue's entries. No I/O.

Encryption shows who made an entry, but not where it belongs. So a sender stamps each entry with its own
count, and with a digest of the queue as far as it has read. A joiner knows nothing from before its view,
so both start anew at each view that has joiners.
"""

from hashlib import blake2b

from sheepgroup.driver import Incarnation
from sheepgroup_drivers.zookeeper.records import Entry, SegmentEnd, Stamp, ViewRecord
from sheepgroup_drivers.zookeeper.seal import TAG_BYTES, Forged

DIGESTS_KEPT = 8192
"""More than the number of entries by which flow control lets a member fall behind."""


class HashChain:
    def __init__(self, first: ViewRecord) -> None:
        self._group, self._view_number = first.group, first.number - 1
        self._segment = first.segment
        self._since = self._length = 0
        self._counts: dict[Incarnation, int] = {}
        self._digests = {0: b""}
        """The digest of the first N entries, by N."""

    def stamp(self, sender: Incarnation) -> Stamp:
        return Stamp(self._since, self._counts[sender], self._length, self._digests[self._length])

    def extend(self, entry: Entry, sealed: bytes) -> bool:
        """Checks the entry and adds it to the chain, or raises `Forged`.

        Returns False for an entry stamped before the last view with joiners. All ignore it, and it is sent
        again.
        """
        if isinstance(entry, ViewRecord):
            self._enter(entry)
        elif isinstance(entry, SegmentEnd):
            if entry != SegmentEnd(self._group, self._segment):
                raise Forged("It ends another segment.")
            self._segment += 1
        elif entry.stamp.since < self._since:
            return False
        else:
            self._count(entry.sender, entry.stamp)
        digest = blake2b(self._digests[self._length] + sealed[-TAG_BYTES:], digest_size=16).digest()
        self._length += 1
        self._digests[self._length] = digest
        self._digests.pop(self._length - DIGESTS_KEPT, None)
        return True

    def _enter(self, view: ViewRecord) -> None:
        if (view.group, view.number) != (self._group, self._view_number + 1):
            raise Forged("It is not the next view.")
        self._view_number = view.number
        if view.joined:
            self._since, self._length, self._digests = view.number, 0, {0: b""}
            self._counts = dict.fromkeys(view.members, 0)
        for member, _ in view.left:
            self._counts.pop(member, None)

    def _count(self, sender: Incarnation, stamp: Stamp) -> None:
        if stamp.since != self._since or stamp.count != self._counts.get(sender):
            raise Forged("It is not the next entry of a member.")
        if stamp.read > self._length - DIGESTS_KEPT and stamp.digest != self._digests.get(stamp.read):
            raise Forged("Its sender was shown another queue.")
        self._counts[sender] += 1
