"""What a node does with its own disk when a primary asks. The term has been checked by then."""

from collections.abc import Callable
from typing import Any, Protocol

from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32

from sheepgroup.store import messages as m
from sheepgroup.store.index import MISSING, NOT_INLINE, Entry, Index, Superblock
from sheepgroup.store.messages import Done, Failure, Found, Refusal, Row, ShardHistory
from sheepgroup.store_protocol import SHARDS, shard_of

_RELEASED_AT_ONCE = 500
_DONE = Done()


class Space(Protocol):
    def fits(self, size: int) -> bool:
        """Whether so many more bytes leave the reserve alone."""

    def take(self, size: int) -> bool:
        """Accounts for a put that was accepted. It may use part of the reserve; False if that is gone."""

    def refuse(self) -> Refusal: ...


class Replica:
    def __init__(self, index: Index, space: Space, shards: int = SHARDS) -> None:
        self.index = index
        self.staged: dict[bytes, tuple[int, int]] = {}
        """The size and checksum of each file that is verified and synced, and waits for its row."""
        self.damaged: list[tuple[int, str]] = []
        """The shard and key of each copy that was found bad, for the node to pass on."""
        self.restored: list[int] = []
        """The shard of each copy that was thought bad and has proved good, for the node to pass on."""
        self.files_changed = False
        self._reject_through: dict[int, bytes] = {}
        self._space = space
        self._shards = shards
        self._handlers: dict[type, Callable[[Any], m.Message]] = {
            m.Query: self._query,
            m.SaveHistories: self._save_histories,
            m.Release: self._release,
            m.Lookup: self.lookup,
            m.Save: self._save,
            m.CheckSpace: self._check_space,
            m.Collect: self._collect,
            m.ScanShard: self._scan_shard,
            m.ScanPrefix: self._scan_prefix,
            m.ScanTombstones: lambda scan: m.Rows(list(index.tombstones(scan.shard, scan.limit)), None),
        }

    def handle(self, request: m.Request[Any]) -> m.Message:
        return self._handlers[type(request)](request)

    def enter(self, fence: int, term: int, lost_term: int) -> None:
        """Commit this before acting in the term: to enter it again after a restart could reuse a stamp."""
        self.index.superblock = replace(
            _superblock_on_entering(term, self.index.superblock, lost_term), fence=fence
        )
        self.index.save_superblock()
        # Not before it joins a term, so that a node which the group refuses can go back to its old release.
        self.index.migrate()
        for shard, old in self.index.histories.items():
            if (new := _history_on_entering(term, old)) is not old:
                self.index.save_history(shard, new)

    def preview(self, term: int, superblock: Superblock, lost_term: int) -> m.PeerInfo:
        """What a store with this superblock would answer for all shards, had it entered the term."""
        histories = {shard: _history_on_entering(term, each) for shard, each in self.index.histories.items()}
        return self._peer_info(_superblock_on_entering(term, superblock, lost_term), histories, {})

    def _query(self, query: m.Query) -> m.PeerInfo:
        index = self.index
        return self._peer_info(
            index.superblock,
            {shard: index.histories[shard] for shard in query.shards if shard in index.histories},
            {shard: replace(index.summaries[shard]) for shard in query.shards if shard in index.summaries},
        )

    def _peer_info(
        self, superblock: Superblock, histories: dict[int, ShardHistory], summaries: dict[int, m.ShardSummary]
    ) -> m.PeerInfo:
        full = not self._space.fits(0)
        return m.PeerInfo(
            superblock.lost_through,
            histories,
            summaries,
            full,
            superblock.copied,
            superblock.interrupted,
            superblock.missed,
        )

    def _save_histories(self, request: m.SaveHistories) -> Done:
        for shard, history in request.histories.items():
            self._merge_history(shard, history)
        return _DONE

    def _merge_history(self, shard: int, history: ShardHistory) -> None:
        if old := self.index.histories.get(shard):
            collected = max(old.collected, history.collected)
            newest = history if (history.at, history.last_clean) > (old.at, old.last_clean) else old
            history = newest if newest.collected == collected else replace(newest, collected=collected)
        if history is not old:
            self.index.save_history(shard, history)

    def _release(self, release: m.Release) -> Done:
        self._merge_history(release.shard, release.history)
        for key, *_ in self.index.stamps(release.shard, "", _RELEASED_AT_ONCE):
            self._replace(release.shard, self.index.find(key), None)
        return Done(more=bool(self.index.summaries[release.shard].rows))

    def _replace(self, shard: int, old: Entry | None, new: Entry | None) -> None:
        if old and old.row.file:
            self.files_changed = True
        self.index.replace(shard, old, new)

    def lookup(self, lookup: m.Lookup) -> Found:
        if lookup.reject_through:
            shard = shard_of(lookup.key, self._shards)
            self._reject_through[shard] = max(lookup.reject_through, self._reject_through.get(shard, b""))
        entry = self.index.find(lookup.key)
        if not entry:
            return Found(None)
        if not lookup.with_data or entry.body == MISSING or entry.row.deleted or entry.row.file:
            return Found(entry.row, entry.body == MISSING)
        data = self.index.data(entry)
        if data is None:
            self.mark_damaged(entry.row)
        return Found(entry.row, data is None, data)

    def mark_damaged(self, row: Row) -> None:
        """Notes that this node's bytes of the version are bad."""
        entry = self.index.find(row.key)
        if entry and entry.row.version == row.version and entry.body != MISSING:
            shard = shard_of(row.key, self._shards)
            self.index.replace(shard, entry, Entry(entry.row, MISSING))
            self.staged.pop(row.file, None)
            self.damaged.append((shard, row.key))

    def mark_intact(self, row: Row) -> None:
        """Notes that a file which could not be read before has now been read whole, and is good."""
        entry = self.index.find(row.key)
        if (
            entry
            and entry.row.file == row.file
            and entry.body == MISSING
            and self.index.owner(row.file) == row.key
        ):
            shard = shard_of(row.key, self._shards)
            self.index.replace(shard, entry, Entry(entry.row, NOT_INLINE))
            self.restored.append(shard)

    def holder_of(self, file: bytes) -> Row | None:
        """The row that has this file, if the file is not known to be bad."""
        key = self.index.owner(file)
        entry = None if key is None else self.index.find(key)
        return entry.row if entry and entry.body != MISSING else None

    def has_file(self, file: bytes, size: int, checksum: int) -> bool:
        row = self.holder_of(file)
        return ((row.size, row.crc32) if row else self.staged.get(file)) == (size, checksum)

    def _save(self, save: m.Save) -> Done | Refusal:
        row, shard = save.row, shard_of(save.row.key, self._shards)
        old = self.index.find(row.key)
        history = self.index.histories.get(shard)
        latest = old.row.stamp if old else history.collected if history else b""
        if row.stamp <= max(latest, self._reject_through.get(shard, b"")):
            return Refusal(Failure.RETRY, "A later write has overtaken this one.")
        body = self._body(save, old)
        if isinstance(body, Refusal):
            if not save.may_be_missing:
                return body
            body = MISSING
        self._replace(shard, old, Entry(row, body))
        if row.file and body != MISSING:
            self.staged.pop(row.file, None)
        return Done(missing=body == MISSING, full=not self._space.fits(0))

    def _body(self, save: m.Save, old: Entry | None) -> int | Refusal:
        row = save.row
        if row.deleted:
            return NOT_INLINE
        if old and old.row.version == row.version and old.body != MISSING:
            return old.body
        if row.file:
            if self.has_file(row.file, row.size, row.crc32) and self.index.owner(row.file) in (None, row.key):
                return NOT_INLINE
            return Refusal(Failure.DAMAGED, "The uploaded file is gone, or belongs to another key.")
        if save.data is None or crc32(save.data) != row.crc32:
            return Refusal(Failure.DAMAGED, "The bytes were damaged on their way to a replica.")
        if (save.may_be_missing and not self._space.fits(row.size)) or not self._space.take(row.size):
            return self._space.refuse()
        return self.index.add_data(save.data)

    def _check_space(self, request: m.CheckSpace) -> Done | Refusal:
        return _DONE if request.size is None or self._space.fits(request.size) else self._space.refuse()

    def _collect(self, collect: m.Collect) -> Done:
        entry, shard = self.index.find(collect.key), shard_of(collect.key, self._shards)
        if entry and entry.row.stamp == collect.stamp:
            self._merge_history(shard, ShardHistory(collected=collect.stamp))
            self._replace(shard, entry, None)
            summary = self.index.summaries[shard]
            summary.collected = max(summary.collected, collect.stamp)
        return _DONE

    def _scan_shard(self, scan: m.ScanShard) -> m.Stamps:
        entries = self.index.stamps(scan.shard, scan.after, scan.limit)
        return m.Stamps(entries, entries[-1][0] if len(entries) == scan.limit else None)

    def _scan_prefix(self, scan: m.ScanPrefix) -> m.Rows:
        found = self.index.scan(max(scan.prefix, scan.after and scan.after + "\0"), scan.limit)
        found = [each for each in found if each[0].startswith(scan.prefix)]
        shards = set(scan.shards)
        rows = [
            replace(self.index.decode_row(request), writes=())
            for _, shard, request in found
            if shard in shards
        ]
        return m.Rows(rows, found[-1][0] if len(found) == scan.limit else None)


def _superblock_on_entering(term: int, superblock: Superblock, lost_term: int) -> Superblock:
    """Ends each range of doubted or lost terms before this one, whose writes the store will get."""
    return replace(
        superblock,
        lost_through=min(max(superblock.lost_through, lost_term), term - 1),
        copied=_before(term, superblock.copied),
        interrupted=_before(term, superblock.interrupted),
        missed=_before(term, superblock.missed),
    )


def _history_on_entering(term: int, old: ShardHistory) -> ShardHistory:
    """Makes a history older than the term, since a start forced from an older log reuses term numbers."""
    if old.at < term:
        return old
    sets = tuple(replace(each, term=min(each.term, term - 1), until=0) for each in old.sets)
    return replace(old, at=term - 1, last_clean=min(old.last_clean, term - 1), sets=sets)


def _before(term: int, spans: m.TermRanges) -> m.TermRanges:
    return tuple((min(first, term - 1), min(last, term - 1)) for first, last in spans)
