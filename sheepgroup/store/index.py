"""A node's rows, small objects and shard histories, in SQLite. Nothing lasts until `commit`."""

import hashlib
import sqlite3
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import astuple
from zlib_ng.zlib_ng import crc32

from sheepgroup.codec import Codec, DecodeError
from sheepgroup.errors import Damaged
from sheepgroup.store.messages import STAMP_BYTES, Row, ShardHistory, ShardSummary, TermRanges

FORMAT = 2
APPLICATION_ID = 0x53475354

# The tables `tallies`, `lineages` and `label` hold the summaries, the histories and the superblock.
_SCHEMA = f"""
BEGIN;
CREATE TABLE objects (
    key TEXT PRIMARY KEY, shard INTEGER, stamp BLOB, deleted_ms INTEGER, body INTEGER, record BLOB
) WITHOUT ROWID;
CREATE INDEX objects_by_shard ON objects (shard, key);
CREATE INDEX tombstones ON objects (shard, deleted_ms) WHERE deleted_ms IS NOT NULL;
CREATE TABLE bodies (id INTEGER PRIMARY KEY, data BLOB);
CREATE TABLE files (name BLOB PRIMARY KEY, key TEXT) WITHOUT ROWID;
CREATE INDEX loose_files ON files (name) WHERE key IS NULL;
CREATE TABLE tallies (record BLOB);
INSERT INTO tallies VALUES (zeroblob(4));
CREATE TABLE lineages (shard INTEGER PRIMARY KEY, record BLOB);
CREATE TABLE label (id INTEGER PRIMARY KEY, record BLOB);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""

MISSING = -1
"""In `body`: this node lacks the bytes."""
NOT_INLINE = 0
"""In `body`: the bytes are in a file, or there are none. Any greater number is a row of `bodies`."""


class Superblock(Struct, array_like=True):
    """Facts about the store as a whole. It is kept in the table `label`."""

    node: str = ""
    fence: int = 0
    """The fence of the last term in which the store took part."""
    lost_through: int = 0
    removed_in: int = 0
    scrubbed_through: str = ""
    scrubbed_ms: int = 0
    copied: TermRanges = ()
    """This, `lost_through`, `interrupted` and `missed` are as in `PeerInfo`."""
    copy_marker: str = ""
    interrupted: TermRanges = ()
    missed: TermRanges = ()
    stopped_cleanly: bool | None = None
    """Set by the last commit of a clean stop, and cleared by the first of a start. Format 1 did not say."""


class Entry(NamedTuple):
    row: Row
    body: int


_ROW, _HISTORY, _SUPERBLOCK = (
    Codec[Row](Row),
    Codec[ShardHistory](ShardHistory),
    Codec[Superblock](Superblock),
)
_SUMMARY = struct.Struct(f">5Q{STAMP_BYTES}s")
"""The summaries of all shards are one value, of which SQLite rewrites only the pages that differ."""


def _with_checksum(record: bytes) -> bytes:
    return record + crc32(record).to_bytes(4)


def _verified(stored: object) -> bytes:
    if not isinstance(stored, bytes) or crc32(stored[:-4]).to_bytes(4) != stored[-4:]:
        raise Damaged("a record in its database does not match its checksum")
    return stored[:-4]


def _fingerprint(stamp: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(stamp, digest_size=8).digest())


class Index:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._execute = database.execute
        if not self._format():
            database.executescript(_SCHEMA)
        self.rollback()

    def _format(self) -> int:
        return int(self._execute("PRAGMA user_version").fetchone()[0])

    def migrate(self) -> None:
        """Format 2 only adds fields. The new number keeps out a release that would drop them."""
        if self._format() < FORMAT:
            self._execute(f"PRAGMA user_version = {FORMAT}")

    def rollback(self) -> None:
        self._database.rollback()
        self.summaries: defaultdict[int, ShardSummary] = defaultdict(ShardSummary)
        self._changed: set[int] = set()
        try:
            self._packed = bytearray(_verified(self._execute("SELECT record FROM tallies").fetchone()[0]))
            for shard, fields in enumerate(_SUMMARY.iter_unpack(self._packed)):
                if any(fields[:-1]) or any(fields[-1]):
                    self.summaries[shard] = ShardSummary(*fields)
            self._sum_summaries()
            records = self._execute("SELECT shard, record FROM lineages")
            self.histories = {shard: _HISTORY.decode(_verified(record)) for shard, record in records}
            superblock = self._execute("SELECT record FROM label").fetchone()
            self.superblock = _SUPERBLOCK.decode(_verified(superblock[0])) if superblock else Superblock()
        except DecodeError as error:
            raise Damaged(f"a record in its database cannot be read: {error}") from None

    def _sum_summaries(self) -> None:
        parts = self.summaries.values()
        self.total = ShardSummary(
            rows=sum(part.rows for part in parts),
            tombstones=sum(part.tombstones for part in parts),
            missing=sum(part.missing for part in parts),
            size=sum(part.size for part in parts),
        )
        """The counts and the size of all shards together."""

    def commit(self) -> None:
        if self._changed:
            self._packed += bytes(max((max(self._changed) + 1) * _SUMMARY.size - len(self._packed), 0))
            for shard in self._changed:
                _SUMMARY.pack_into(self._packed, shard * _SUMMARY.size, *astuple(self.summaries[shard]))
            self._execute("UPDATE tallies SET record = ?", (_with_checksum(bytes(self._packed)),))
            self._changed.clear()
        self._database.commit()

    def save_superblock(self) -> None:
        self._execute(
            "REPLACE INTO label VALUES (1, ?)", (_with_checksum(_SUPERBLOCK.encode(self.superblock)),)
        )

    def save_history(self, shard: int, history: ShardHistory) -> None:
        self.histories[shard] = history
        self._execute(
            "REPLACE INTO lineages VALUES (?, ?)", (shard, _with_checksum(_HISTORY.encode(history)))
        )

    def find(self, key: str) -> Entry | None:
        found = self._execute("SELECT record, body FROM objects WHERE key = ?", (key,)).fetchone()
        if not found:
            return None
        row = _ROW.decode(_verified(found[0]))
        if row.key != key:
            raise Damaged("a record in its database is filed under another key")
        return Entry(row, found[1])

    def data(self, entry: Entry) -> bytes | None:
        """A small object's bytes, if they are as they were written."""
        found = self._execute("SELECT data FROM bodies WHERE id = ?", (entry.body,)).fetchone()
        data = found and found[0]
        good = isinstance(data, bytes) and len(data) == entry.row.size and crc32(data) == entry.row.crc32
        return data if good else None

    def add_data(self, data: bytes) -> int:
        body = self._execute("INSERT INTO bodies (data) VALUES (?)", (data,)).lastrowid
        assert body
        return body

    def replace(self, shard: int, old: Entry | None, new: Entry | None) -> None:
        """Adds, changes or drops a key's row, and lets go of the bytes that it no longer uses."""
        self._changed.add(shard)
        old_file, new_file = old.row.file if old else b"", new.row.file if new else b""
        if old:
            self._count(shard, old, -1)
            if old.body > 0 and not (new and new.body == old.body):
                self._execute("DELETE FROM bodies WHERE id = ?", (old.body,))
            if old_file and old_file != new_file:
                self._execute("UPDATE files SET key = NULL WHERE name = ?", (old_file,))
            if not new:
                self._execute("DELETE FROM objects WHERE key = ?", (old.row.key,))
        if new:
            row = new.row
            self._count(shard, new, 1)
            self._execute(
                "INSERT INTO objects VALUES (?1, ?2, ?3, ?4, ?5, ?6) "
                "ON CONFLICT (key) DO UPDATE SET stamp = ?3, deleted_ms = ?4, body = ?5, record = ?6",
                (
                    row.key,
                    shard,
                    row.stamp,
                    row.time_ms if row.deleted else None,
                    new.body,
                    _with_checksum(_ROW.encode(row)),
                ),
            )
            if new_file and new.body != MISSING:
                self._execute("REPLACE INTO files VALUES (?, ?)", (new_file, row.key))

    def _count(self, shard: int, entry: Entry, sign: int) -> None:
        self.summaries[shard].digest ^= _fingerprint(entry.row.stamp)
        for summary in (self.summaries[shard], self.total):
            summary.rows += sign
            if entry.row.deleted:
                summary.tombstones += sign
            elif entry.body == MISSING:
                summary.missing += sign
            else:
                summary.size += sign * entry.row.size

    def recount(self) -> None:
        """Works out the summaries again from the rows."""
        self._changed.update(self.summaries)
        for shard, summary in self.summaries.items():
            self.summaries[shard] = ShardSummary(collected=summary.collected)
        self._sum_summaries()
        for shard, record, body in self._execute("SELECT shard, record, body FROM objects"):
            self._changed.add(shard)
            self._count(shard, Entry(self.decode_row(record), body), 1)

    def stamps(self, shard: int, after: str, limit: int) -> list[tuple[str, bytes, bool, bool]]:
        query = "SELECT key, stamp, deleted_ms, body FROM objects INDEXED BY objects_by_shard "
        query += "WHERE shard = ? AND key > ? ORDER BY key LIMIT ?"
        found = self._execute(query, (shard, after, limit))
        return [
            (key, stamp, deleted_ms is not None, body == MISSING) for key, stamp, deleted_ms, body in found
        ]

    def scan(self, start: str, limit: int) -> list[tuple[str, int, bytes]]:
        """The key, shard and stored record of the rows from `start` on."""
        query = "SELECT key, shard, record FROM objects WHERE key >= ? ORDER BY key LIMIT ?"
        return self._execute(query, (start, limit)).fetchall()

    @staticmethod
    def decode_row(stored: bytes) -> Row:
        return _ROW.decode(_verified(stored))

    def tombstones(self, shard: int, limit: int) -> Iterator[Row]:
        query = "SELECT record FROM objects WHERE shard = ? AND deleted_ms IS NOT NULL "
        query += "ORDER BY deleted_ms LIMIT ?"
        return (self.decode_row(record) for (record,) in self._execute(query, (shard, limit)).fetchall())

    def add_file(self, name: bytes) -> None:
        """Call and commit before the file appears, so that a crash cannot leave it unaccounted for."""
        self._execute("INSERT OR IGNORE INTO files VALUES (?, NULL)", (name,))

    def owner(self, name: bytes) -> str | None:
        found = self._execute("SELECT key FROM files WHERE name = ?", (name,)).fetchone()
        return found[0] if found else None

    def orphan_files(self, limit: int) -> list[bytes]:
        return [
            name for (name,) in self._execute("SELECT name FROM files WHERE key IS NULL LIMIT ?", (limit,))
        ]

    def forget_files(self, names: list[bytes]) -> None:
        self._database.executemany("DELETE FROM files WHERE name = ? AND key IS NULL", zip(names))
