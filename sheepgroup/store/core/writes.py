"""Puts and deletes, each applied once however often it is sent."""

from dataclasses import dataclass

from sheepgroup.store.core.keys import Keys, not_found
from sheepgroup.store.core.primary import Primary
from sheepgroup.store.core.shard import Shard
from sheepgroup.store.core.tasks import granted
from sheepgroup.store.messages import Discard, Done, Failure, Lookup, Pull, Refusal, Refused, Room, Row, Save

REMEMBERED_RETRIES = 20_000


@dataclass(slots=True)
class Write:
    """As in store.proto."""

    key: str
    id: bytes
    delete: bool = False
    data: bytes | None = None
    size: int = 0
    crc32: int = 0
    file: bytes = b""
    uploaded_to: str = ""
    if_version: bytes | None = None
    retry_after: bytes = b""
    begun: bool = False

    def answer(self, result: object) -> object:
        """What to tell the client. A write that no replica has seen may simply be sent again."""
        if not isinstance(result, Refusal):
            return result
        if result.failure == Failure.RETRY and not self.begun:
            return Refusal(Failure.MOVED, result.reason)
        if result.failure in (Failure.FULL, Failure.DAMAGED) and (self.begun or self.retry_after):
            # A client would take either as proof that nothing was written.
            return Refusal(
                Failure.UNAVAILABLE, f"{result.reason} The write may or may not have been applied."
            )
        return result


@dataclass(slots=True)
class _Older:
    """The writes that dropped out of a key's row in this term: all after `forgotten`, up to `through`."""

    forgotten: bytes
    through: bytes
    versions: dict[bytes, bytes]


class Writes:
    remembered_writes = 16

    def __init__(self, primary: Primary, keys: Keys) -> None:
        self._primary, self._keys, self._tasks = primary, keys, primary.tasks
        self._retried: dict[bytes, None] = {}
        self._older: dict[str, _Older] = {}
        self._older_count = 0

    async def perform(self, write: Write) -> Row:
        shard = self._primary.shard(write.key)
        if write.retry_after:
            self._retried[write.id] = None
            if len(self._retried) > REMEMBERED_RETRIES:
                del self._retried[next(iter(self._retried))]
        if not write.file:
            return await self._tasks.holding(write.key, lambda: self._apply(shard, write))
        await self._primary.view(shard)
        sources = tuple(dict.fromkeys((write.uploaded_to, *shard.replicas)))
        pull = Pull(write.file, write.size, write.crc32, sources)
        staged = await self._tasks.poll(dict.fromkeys(shard.replicas, pull))
        (outcome,) = await self._tasks.join(
            [self._tasks.holding(write.key, lambda: self._apply(shard, write, staged))]
        )
        if not (outcome.file if isinstance(outcome, Row) else outcome.failure == Failure.RETRY):
            await self._tasks.poll(dict.fromkeys(shard.replicas, Discard(write.file)))
        if isinstance(outcome, Refusal):
            raise Refused(outcome.failure, outcome.reason)
        return outcome

    async def _apply(
        self, shard: Shard, write: Write, staged: dict[str, Done | Refusal] | None = None
    ) -> Row:
        if write.key in self._keys.in_doubt:
            row = (await self._keys.settle(shard, write.key)).row
        elif shard.view and shard.view.level:
            row = (await self._tasks.ask(self._primary.node, Lookup(write.key))).row
            if not row and write.if_version == b"":
                # A damaged index can hide a row from one replica.
                row = (await self._keys.survey(shard, write.key)).row
        else:
            row = (await self._keys.survey(shard, write.key)).row
        if self._verdict(shard, write, row):
            # To answer without writing is to read.
            row = (await self._keys.settle(shard, write.key)).row
            verdict = self._verdict(shard, write, row)
            if isinstance(verdict, Refused):
                raise verdict
            if verdict:
                return verdict
        if staged:
            granted(staged)
        elif not write.delete and (doubtful := self._keys.short_of_room(shard)):
            await self._tasks.ask_each(doubtful, Room(write.size))
        new = self._successor(shard, write, row)
        write.begun = True
        await self._keys.save(shard, write.key, dict.fromkeys(shard.replicas, Save(new, write.data)))
        if write.key in shard.unreadable_keys:
            shard.unreadable_keys.remove(write.key)
            self._primary.suspect(shard)
        if row and len(row.writes) == len(new.writes):
            self._remember(row, new)
        return new

    def _verdict(self, shard: Shard, write: Write, row: Row | None) -> Row | Refused | None:
        """The answer to a write that must not be applied."""
        older = self._older_than(row) if row else None
        forgotten = older.forgotten if older else row.forgotten if row else shard.lineage.collected
        recalled = [(write.id, older.versions[write.id])] if older and write.id in older.versions else []
        for its_id, version in (*row.writes, *recalled) if row else ():
            if its_id == write.id:
                time_ms = row.time_ms if row and row.version == version else 0
                return Row(
                    write.key, version, version, write.delete, write.size, write.crc32, b"", time_ms, (), b""
                )
        if not write.retry_after and write.id in self._retried:
            return Refused(Failure.RETRY, "A later attempt at this write has overtaken this one.")
        if write.retry_after and forgotten > write.retry_after:
            reason = (
                f"The write to {write.key!r} was interrupted, and it is too late to tell if it was applied."
            )
            return Refused(Failure.UNAVAILABLE, reason)
        version = row.version if row and not row.deleted else b""
        if write.if_version is not None and write.if_version != version:
            state = f"has the version {version.hex()}" if version else "does not exist"
            return Refused(Failure.CONFLICT, f"The object {write.key!r} {state}, so it was left as it is.")
        return not_found(write.key) if write.delete and not version else None

    def _older_than(self, row: Row) -> _Older | None:
        older = self._older.get(row.key)
        return older if older and older.through == row.forgotten else None

    def _remember(self, old: Row, new: Row) -> None:
        """The retries that follow a failover must not push each other out of a busy key's row."""
        if self._older_count >= REMEMBERED_RETRIES:
            self._older, self._older_count = {}, 0
        older = self._older[old.key] = self._older_than(old) or _Older(old.forgotten, b"", {})
        older.through = new.forgotten
        older.versions.update(old.writes[:1])
        self._older_count += 1

    def _successor(self, shard: Shard, write: Write, row: Row | None) -> Row:
        stamp = self._primary.next_stamp()
        writes, forgotten = (row.writes, row.forgotten) if row else ((), shard.lineage.collected)
        if len(writes) >= self.remembered_writes:
            writes, forgotten = writes[1:], max(forgotten, writes[0][1])
        writes, now_ms = (*writes, (write.id, stamp)), self._primary.now_ms
        return Row(
            write.key,
            stamp,
            stamp,
            write.delete,
            write.size,
            write.crc32,
            write.file,
            now_ms,
            writes,
            forgotten,
        )
