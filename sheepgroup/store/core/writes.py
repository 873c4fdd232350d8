"""Puts and deletes, each applied once however often it is sent."""

from dataclasses import dataclass

from sheepgroup.store.core.keys import Keys, not_found
from sheepgroup.store.core.primary import Primary
from sheepgroup.store.core.shard import Shard
from sheepgroup.store.core.tasks import raise_if_refused
from sheepgroup.store.messages import (
    CheckSpace,
    Discard,
    Done,
    Failure,
    Lookup,
    Pull,
    Refusal,
    Refused,
    Row,
    Save,
)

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
            # These two failures tell a client that nothing was written, which may not be so here.
            return Refusal(
                Failure.UNAVAILABLE, f"{result.reason} The write may or may not have been applied."
            )
        return result


@dataclass(slots=True)
class _EvictedWrites:
    """The writes that no longer fit in a key's row: all after `forgotten`, up to `through`."""

    forgotten: bytes
    through: bytes
    versions: dict[bytes, bytes]


class Writes:
    remembered_writes = 16

    def __init__(self, primary: Primary, keys: Keys) -> None:
        self._primary, self._keys, self._tasks = primary, keys, primary.tasks
        self._retried: dict[bytes, None] = {}
        self._evicted: dict[str, _EvictedWrites] = {}
        self._evicted_count = 0

    async def perform(self, write: Write) -> Row:
        shard = self._primary.shard(write.key)
        if write.retry_after:
            self._retried[write.id] = None
            if len(self._retried) > REMEMBERED_RETRIES:
                del self._retried[next(iter(self._retried))]
        if not write.file:
            return await self._tasks.with_lock(write.key, lambda: self._apply(shard, write))
        await self._primary.plan(shard)
        sources = tuple(dict.fromkeys((write.uploaded_to, *shard.replicas)))
        pull = Pull(write.file, write.size, write.crc32, sources)
        staged = await self._tasks.poll(dict.fromkeys(shard.replicas, pull))
        (outcome,) = await self._tasks.join(
            [self._tasks.with_lock(write.key, lambda: self._apply(shard, write, staged))]
        )
        if not (outcome.file if isinstance(outcome, Row) else outcome.failure == Failure.RETRY):
            await self._tasks.poll(dict.fromkeys(shard.replicas, Discard(write.file)))
        if isinstance(outcome, Refusal):
            raise Refused(outcome.failure, outcome.reason)
        return outcome

    async def _apply(
        self, shard: Shard, write: Write, staged: dict[str, Done | Refusal] | None = None
    ) -> Row:
        if write.key in self._keys.failed_writes:
            row = (await self._keys.read_repair(shard, write.key)).row
        elif shard.plan and shard.plan.in_sync:
            row = (await self._tasks.ask(self._primary.node, Lookup(write.key))).row
            if not row and write.if_version == b"":
                # A damaged index can hide a row from one replica.
                row = (await self._keys.read_state(shard, write.key)).row
        else:
            row = (await self._keys.read_state(shard, write.key)).row
        if self._early_answer(shard, write, row):
            # An answer such as a conflict reveals the value, so the replicas must agree on it first, as for a
            # read.
            row = (await self._keys.read_repair(shard, write.key)).row
            verdict = self._early_answer(shard, write, row)
            if isinstance(verdict, Refused):
                raise verdict
            if verdict:
                return verdict
        if staged:
            raise_if_refused(staged)
        elif not write.delete and (maybe_full := self._keys.short_of_room(shard)):
            await self._tasks.ask_each(maybe_full, CheckSpace(write.size))
        new = self._next_row(shard, write, row)
        write.begun = True
        await self._keys.save(shard, write.key, dict.fromkeys(shard.replicas, Save(new, write.data)))
        if write.key in shard.unreadable_keys:
            shard.unreadable_keys.remove(write.key)
            self._primary.request_compare(shard)
        if row and len(row.writes) == len(new.writes):
            self._remember(row, new)
        return new

    def _early_answer(self, shard: Shard, write: Write, row: Row | None) -> Row | Refused | None:
        """The answer if the write must not be applied: it was applied before, or its condition fails."""
        evicted = self._evicted_from(row) if row else None
        forgotten = evicted.forgotten if evicted else row.forgotten if row else shard.history.collected
        recalled = (
            [(write.id, evicted.versions[write.id])] if evicted and write.id in evicted.versions else []
        )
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

    def _evicted_from(self, row: Row) -> _EvictedWrites | None:
        evicted = self._evicted.get(row.key)
        return evicted if evicted and evicted.through == row.forgotten else None

    def _remember(self, old: Row, new: Row) -> None:
        """Keeps the write that drops out of a row, so that a retry is recognised even on a busy key."""
        if self._evicted_count >= REMEMBERED_RETRIES:
            self._evicted, self._evicted_count = {}, 0
        evicted = self._evicted[old.key] = self._evicted_from(old) or _EvictedWrites(old.forgotten, b"", {})
        evicted.through = new.forgotten
        evicted.versions.update(old.writes[:1])
        self._evicted_count += 1

    def _next_row(self, shard: Shard, write: Write, row: Row | None) -> Row:
        stamp = self._primary.next_stamp()
        writes, forgotten = (row.writes, row.forgotten) if row else ((), shard.history.collected)
        if len(writes) >= self.remembered_writes:
            writes, forgotten = writes[1:], max(forgotten, writes[0][1])
        writes, now_ms = (*writes, (write.id, stamp)), self._primary.date_ms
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
