"""What a node does with its own disk when a primary asks. The term has been checked by then."""

from collections.abc import Callable
from typing import Any, Protocol

from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32

from sheepgroup.store import messages as m
from sheepgroup.store.messages import Done, Failure, Found, Lineage, Refusal, Row
from sheepgroup.store.shelf import ELSEWHERE, HOLLOW, Entry, Label, Shelf
from sheepgroup.store_protocol import SHARDS, shard_of

_RELEASED_AT_ONCE = 500
_DONE = Done()


class Space(Protocol):
    def fits(self, size: int) -> bool:
        """Whether so many more bytes leave the reserve alone."""

    def take(self, size: int) -> bool:
        """Accounts for a write that was let in before the reserve was reached; False if it cannot be had."""

    def refuse(self) -> Refusal: ...


class Replica:
    def __init__(self, shelf: Shelf, space: Space, shards: int = SHARDS) -> None:
        self.shelf = shelf
        self.staged: dict[bytes, tuple[int, int]] = {}
        """The size and checksum of each file that is verified and synced, and waits for its row."""
        self.damaged: list[tuple[int, str]] = []
        """The shard and key of each copy that was found bad, for the node to pass on."""
        self.restored: list[int] = []
        """The shard of each copy that was thought bad and has proved good, for the node to pass on."""
        self.files_changed = False
        self._barred: dict[int, bytes] = {}
        self._space = space
        self._shards = shards
        self._handlers: dict[type, Callable[[Any], m.Message]] = {
            m.Query: self._query,
            m.Record: self._record,
            m.Release: self._release,
            m.Lookup: self.lookup,
            m.Save: self._save,
            m.Room: self._room,
            m.Collect: self._collect,
            m.ScanShard: self._scan_shard,
            m.ScanPrefix: self._scan_prefix,
            m.ScanTombstones: lambda scan: m.Rows(list(shelf.tombstones(scan.shard, scan.limit)), None),
        }

    def handle(self, request: m.Request[Any]) -> m.Message:
        return self._handlers[type(request)](request)

    def enter(self, fence: int, term: int, lost_term: int) -> None:
        """Commit this before acting in the term: a second life in it could use a stamp twice."""
        self.shelf.label = replace(_label_on_entering(term, self.shelf.label, lost_term), fence=fence)
        self.shelf.save_label()
        # No sooner, so that a node which its group refuses can go back to the release that it came from.
        self.shelf.migrate()
        for shard, old in self.shelf.lineages.items():
            if (new := _lineage_on_entering(term, old)) is not old:
                self.shelf.save_lineage(shard, new)

    def preview(self, term: int, label: Label, lost_term: int) -> m.Report:
        """What a store with this label would answer for all shards, had it entered the term."""
        lineages = {shard: _lineage_on_entering(term, each) for shard, each in self.shelf.lineages.items()}
        return self._report(_label_on_entering(term, label, lost_term), lineages, {})

    def _query(self, query: m.Query) -> m.Report:
        shelf = self.shelf
        return self._report(
            shelf.label,
            {shard: shelf.lineages[shard] for shard in query.shards if shard in shelf.lineages},
            {shard: replace(shelf.tallies[shard]) for shard in query.shards if shard in shelf.tallies},
        )

    def _report(self, label: Label, lineages: dict[int, Lineage], tallies: dict[int, m.Tally]) -> m.Report:
        full = not self._space.fits(0)
        return m.Report(
            label.lost_through, lineages, tallies, full, label.copied, label.interrupted, label.missed
        )

    def _record(self, record: m.Record) -> Done:
        for shard, lineage in record.lineages.items():
            self._keep(shard, lineage)
        return _DONE

    def _keep(self, shard: int, lineage: Lineage) -> None:
        if old := self.shelf.lineages.get(shard):
            collected = max(old.collected, lineage.collected)
            newest = lineage if (lineage.at, lineage.whole) > (old.at, old.whole) else old
            lineage = newest if newest.collected == collected else replace(newest, collected=collected)
        if lineage is not old:
            self.shelf.save_lineage(shard, lineage)

    def _release(self, release: m.Release) -> Done:
        self._keep(release.shard, release.lineage)
        for key, *_ in self.shelf.stamps(release.shard, "", _RELEASED_AT_ONCE):
            self._replace(release.shard, self.shelf.find(key), None)
        return Done(more=bool(self.shelf.tallies[release.shard].rows))

    def _replace(self, shard: int, old: Entry | None, new: Entry | None) -> None:
        if old and old.row.file:
            self.files_changed = True
        self.shelf.replace(shard, old, new)

    def lookup(self, lookup: m.Lookup) -> Found:
        if lookup.bar:
            shard = shard_of(lookup.key, self._shards)
            self._barred[shard] = max(lookup.bar, self._barred.get(shard, b""))
        entry = self.shelf.find(lookup.key)
        if not entry:
            return Found(None)
        if not lookup.with_data or entry.body == HOLLOW or entry.row.deleted or entry.row.file:
            return Found(entry.row, entry.body == HOLLOW)
        data = self.shelf.data(entry)
        if data is None:
            self.condemn(entry.row)
        return Found(entry.row, data is None, data)

    def condemn(self, row: Row) -> None:
        """Notes that this node's bytes of the version are bad."""
        entry = self.shelf.find(row.key)
        if entry and entry.row.version == row.version and entry.body != HOLLOW:
            shard = shard_of(row.key, self._shards)
            self.shelf.replace(shard, entry, Entry(entry.row, HOLLOW))
            self.staged.pop(row.file, None)
            self.damaged.append((shard, row.key))

    def acquit(self, row: Row) -> None:
        """Notes that a file which could not be read before has now been read whole, and is good."""
        entry = self.shelf.find(row.key)
        if (
            entry
            and entry.row.file == row.file
            and entry.body == HOLLOW
            and self.shelf.owner(row.file) == row.key
        ):
            shard = shard_of(row.key, self._shards)
            self.shelf.replace(shard, entry, Entry(entry.row, ELSEWHERE))
            self.restored.append(shard)

    def holder_of(self, file: bytes) -> Row | None:
        """The row that has this file, if the file is not known to be bad."""
        key = self.shelf.owner(file)
        entry = None if key is None else self.shelf.find(key)
        return entry.row if entry and entry.body != HOLLOW else None

    def has_file(self, file: bytes, size: int, checksum: int) -> bool:
        row = self.holder_of(file)
        return ((row.size, row.crc32) if row else self.staged.get(file)) == (size, checksum)

    def _save(self, save: m.Save) -> Done | Refusal:
        row, shard = save.row, shard_of(save.row.key, self._shards)
        old = self.shelf.find(row.key)
        lineage = self.shelf.lineages.get(shard)
        latest = old.row.stamp if old else lineage.collected if lineage else b""
        if row.stamp <= max(latest, self._barred.get(shard, b"")):
            return Refusal(Failure.RETRY, "A later write has overtaken this one.")
        body = self._body(save, old)
        if isinstance(body, Refusal):
            if not save.may_be_hollow:
                return body
            body = HOLLOW
        self._replace(shard, old, Entry(row, body))
        if row.file and body != HOLLOW:
            self.staged.pop(row.file, None)
        return Done(hollow=body == HOLLOW, full=not self._space.fits(0))

    def _body(self, save: m.Save, old: Entry | None) -> int | Refusal:
        row = save.row
        if row.deleted:
            return ELSEWHERE
        if old and old.row.version == row.version and old.body != HOLLOW:
            return old.body
        if row.file:
            if self.has_file(row.file, row.size, row.crc32) and self.shelf.owner(row.file) in (None, row.key):
                return ELSEWHERE
            return Refusal(Failure.DAMAGED, "The uploaded file is gone, or belongs to another key.")
        if save.data is None or crc32(save.data) != row.crc32:
            return Refusal(Failure.DAMAGED, "The bytes were damaged on their way to a replica.")
        if (save.may_be_hollow and not self._space.fits(row.size)) or not self._space.take(row.size):
            return self._space.refuse()
        return self.shelf.add_data(save.data)

    def _room(self, room: m.Room) -> Done | Refusal:
        return _DONE if room.size is None or self._space.fits(room.size) else self._space.refuse()

    def _collect(self, collect: m.Collect) -> Done:
        entry, shard = self.shelf.find(collect.key), shard_of(collect.key, self._shards)
        if entry and entry.row.stamp == collect.stamp:
            self._keep(shard, Lineage(collected=collect.stamp))
            self._replace(shard, entry, None)
            tally = self.shelf.tallies[shard]
            tally.collected = max(tally.collected, collect.stamp)
        return _DONE

    def _scan_shard(self, scan: m.ScanShard) -> m.Stamps:
        entries = self.shelf.stamps(scan.shard, scan.after, scan.limit)
        return m.Stamps(entries, entries[-1][0] if len(entries) == scan.limit else None)

    def _scan_prefix(self, scan: m.ScanPrefix) -> m.Rows:
        found = self.shelf.scan(max(scan.prefix, scan.after and scan.after + "\0"), scan.limit)
        found = [each for each in found if each[0].startswith(scan.prefix)]
        shards = set(scan.shards)
        rows = [
            replace(self.shelf.open_record(record), writes=())
            for _, shard, record in found
            if shard in shards
        ]
        return m.Rows(rows, found[-1][0] if len(found) == scan.limit else None)


def _label_on_entering(term: int, label: Label, lost_term: int) -> Label:
    """No doubt reaches into the term that is entered, though a forced start may use its number again."""
    return replace(
        label,
        lost_through=min(max(label.lost_through, lost_term), term - 1),
        copied=_before(term, label.copied),
        interrupted=_before(term, label.interrupted),
        missed=_before(term, label.missed),
    )


def _lineage_on_entering(term: int, old: Lineage) -> Lineage:
    """A start that was forced from an older log uses term numbers again. Stored ones must stay older."""
    if old.at < term:
        return old
    sets = tuple(replace(each, term=min(each.term, term - 1), until=0) for each in old.sets)
    return replace(old, at=term - 1, whole=min(old.whole, term - 1), sets=sets)


def _before(term: int, spans: m.Spans) -> m.Spans:
    return tuple((min(first, term - 1), min(last, term - 1)) for first, last in spans)
