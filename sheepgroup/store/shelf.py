"""A node's rows, small objects and lineages, in SQLite. Nothing lasts until `commit`."""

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
from sheepgroup.store.messages import STAMP_BYTES, Lineage, Row, Spans, Tally

FORMAT = 2
APPLICATION_ID = 0x53475354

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

HOLLOW = -1
"""In `body`: this node lacks the bytes."""
ELSEWHERE = 0
"""In `body`: the bytes are in a file, or there are none. Any greater number is a row of `bodies`."""


class Label(Struct, array_like=True):
    """Facts about the store as a whole."""

    node: str = ""
    fence: int = 0
    """Of the last term in which it took part."""
    lost_through: int = 0
    removed_in: int = 0
    scrubbed_through: str = ""
    scrubbed_ms: int = 0
    copied: Spans = ()
    """As in `Report`, like `interrupted` and `missed`."""
    anchor: str = ""
    interrupted: Spans = ()
    missed: Spans = ()
    stopped_cleanly: bool | None = None
    """Set by the last commit of a clean stop, and cleared by the first of a start. Format 1 did not say."""


class Entry(NamedTuple):
    row: Row
    body: int


_ROW, _LINEAGE, _LABEL = Codec[Row](Row), Codec[Lineage](Lineage), Codec[Label](Label)
_TALLY = struct.Struct(f">5Q{STAMP_BYTES}s")
"""All shards' tallies are one value, of which SQLite rewrites only the pages that differ."""


def _seal(record: bytes) -> bytes:
    return record + crc32(record).to_bytes(4)


def _unseal(sealed: object) -> bytes:
    if not isinstance(sealed, bytes) or crc32(sealed[:-4]).to_bytes(4) != sealed[-4:]:
        raise Damaged("a record in its database does not match its checksum")
    return sealed[:-4]


def _fingerprint(stamp: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(stamp, digest_size=8).digest())


class Shelf:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._execute = database.execute
        if not self._format():
            database.executescript(_SCHEMA)
        self.rollback()

    def _format(self) -> int:
        return int(self._execute("PRAGMA user_version").fetchone()[0])

    def migrate(self) -> None:
        """Format 2 only appends fields to records. This keeps out a release that would drop them."""
        if self._format() < FORMAT:
            self._execute(f"PRAGMA user_version = {FORMAT}")

    def rollback(self) -> None:
        self._database.rollback()
        self.tallies: defaultdict[int, Tally] = defaultdict(Tally)
        self._changed: set[int] = set()
        try:
            self._packed = bytearray(_unseal(self._execute("SELECT record FROM tallies").fetchone()[0]))
            for shard, fields in enumerate(_TALLY.iter_unpack(self._packed)):
                if any(fields[:-1]) or any(fields[-1]):
                    self.tallies[shard] = Tally(*fields)
            self._sum_tallies()
            records = self._execute("SELECT shard, record FROM lineages")
            self.lineages = {shard: _LINEAGE.decode(_unseal(record)) for shard, record in records}
            label = self._execute("SELECT record FROM label").fetchone()
            self.label = _LABEL.decode(_unseal(label[0])) if label else Label()
        except DecodeError as error:
            raise Damaged(f"a record in its database cannot be read: {error}") from None

    def _sum_tallies(self) -> None:
        parts = self.tallies.values()
        self.total = Tally(
            rows=sum(part.rows for part in parts),
            tombstones=sum(part.tombstones for part in parts),
            hollow=sum(part.hollow for part in parts),
            size=sum(part.size for part in parts),
        )
        """The counts and the size of all shards together."""

    def commit(self) -> None:
        if self._changed:
            self._packed += bytes(max((max(self._changed) + 1) * _TALLY.size - len(self._packed), 0))
            for shard in self._changed:
                _TALLY.pack_into(self._packed, shard * _TALLY.size, *astuple(self.tallies[shard]))
            self._execute("UPDATE tallies SET record = ?", (_seal(bytes(self._packed)),))
            self._changed.clear()
        self._database.commit()

    def save_label(self) -> None:
        self._execute("REPLACE INTO label VALUES (1, ?)", (_seal(_LABEL.encode(self.label)),))

    def save_lineage(self, shard: int, lineage: Lineage) -> None:
        self.lineages[shard] = lineage
        self._execute("REPLACE INTO lineages VALUES (?, ?)", (shard, _seal(_LINEAGE.encode(lineage))))

    def find(self, key: str) -> Entry | None:
        found = self._execute("SELECT record, body FROM objects WHERE key = ?", (key,)).fetchone()
        if not found:
            return None
        row = _ROW.decode(_unseal(found[0]))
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
                    _seal(_ROW.encode(row)),
                ),
            )
            if new_file and new.body != HOLLOW:
                self._execute("REPLACE INTO files VALUES (?, ?)", (new_file, row.key))

    def _count(self, shard: int, entry: Entry, sign: int) -> None:
        self.tallies[shard].digest ^= _fingerprint(entry.row.stamp)
        for tally in (self.tallies[shard], self.total):
            tally.rows += sign
            if entry.row.deleted:
                tally.tombstones += sign
            elif entry.body == HOLLOW:
                tally.hollow += sign
            else:
                tally.size += sign * entry.row.size

    def recount(self) -> None:
        """Makes the tallies anew from the rows."""
        self._changed.update(self.tallies)
        for shard, tally in self.tallies.items():
            self.tallies[shard] = Tally(collected=tally.collected)
        self._sum_tallies()
        for shard, record, body in self._execute("SELECT shard, record, body FROM objects"):
            self._changed.add(shard)
            self._count(shard, Entry(self.open_record(record), body), 1)

    def stamps(self, shard: int, after: str, limit: int) -> list[tuple[str, bytes, bool, bool]]:
        query = "SELECT key, stamp, deleted_ms, body FROM objects INDEXED BY objects_by_shard "
        query += "WHERE shard = ? AND key > ? ORDER BY key LIMIT ?"
        found = self._execute(query, (shard, after, limit))
        return [
            (key, stamp, deleted_ms is not None, body == HOLLOW) for key, stamp, deleted_ms, body in found
        ]

    def scan(self, start: str, limit: int) -> list[tuple[str, int, bytes]]:
        """The key, shard and sealed record of the rows from `start` on."""
        query = "SELECT key, shard, record FROM objects WHERE key >= ? ORDER BY key LIMIT ?"
        return self._execute(query, (start, limit)).fetchall()

    @staticmethod
    def open_record(sealed: bytes) -> Row:
        return _ROW.decode(_unseal(sealed))

    def tombstones(self, shard: int, limit: int) -> Iterator[Row]:
        query = "SELECT record FROM objects WHERE shard = ? AND deleted_ms IS NOT NULL "
        query += "ORDER BY deleted_ms LIMIT ?"
        return (self.open_record(record) for (record,) in self._execute(query, (shard, limit)).fetchall())

    def add_file(self, name: bytes) -> None:
        """Call and commit before the file appears, so that a crash cannot leave it unaccounted for."""
        self._execute("INSERT OR IGNORE INTO files VALUES (?, NULL)", (name,))

    def owner(self, name: bytes) -> str | None:
        found = self._execute("SELECT key FROM files WHERE name = ?", (name,)).fetchone()
        return found[0] if found else None

    def loose_files(self, limit: int) -> list[bytes]:
        return [
            name for (name,) in self._execute("SELECT name FROM files WHERE key IS NULL LIMIT ?", (limit,))
        ]

    def forget_files(self, names: list[bytes]) -> None:
        self._database.executemany("DELETE FROM files WHERE name = ? AND key IS NULL", zip(names))
