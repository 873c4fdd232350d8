"""Reading and writing one key, on its shard's primary."""

from dataclasses import dataclass

from msgspec.structs import replace

from sheepgroup.store.core import peering
from sheepgroup.store.core.primary import Primary
from sheepgroup.store.core.shard import Shard, View
from sheepgroup.store.core.tasks import granted
from sheepgroup.store.messages import (
    Discard,
    Done,
    Failure,
    Found,
    Lookup,
    Pull,
    Refusal,
    Refused,
    Room,
    Row,
    Save,
)

REMEMBERED_RETRIES = 100_000
_ROOM_TRUSTED_S = 1.0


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


@dataclass(slots=True)
class Survey:
    """A key as its shard's sources have it."""

    view: View
    found: dict[str, Found]
    row: Row | None
    settled: bool
    holders: list[str]
    """The nodes that have the bytes of `row`."""
    data: bytes | None = None

    @property
    def live(self) -> Row | None:
        return self.row if self.row and not self.row.deleted else None

    @property
    def lacking(self) -> list[str]:
        return [node for node in self.view.replicas if node not in self.holders] if self.live else []


class Keys:
    remembered_writes = 16

    def __init__(self, primary: Primary) -> None:
        self._primary = primary
        self._tasks = primary.tasks
        self._retried: dict[bytes, None] = {}
        self._room_heard_at: dict[str, float] = {}

    async def get(self, key: str, with_data: bool) -> Survey:
        shard = self._primary.shard(key)
        survey = await self.survey(shard, key, with_data)
        if not survey.settled:
            survey = await self._tasks.holding(key, lambda: self.settle(shard, key))
        if not (row := survey.live):
            raise _not_found(key)
        if survey.view.level and survey.lacking:
            self._primary.suspect(shard)
        if with_data and not (survey.holders if row.file else await self._fetch(survey)):
            raise self._unreadable(shard, key)
        return survey

    async def survey(self, shard: Shard, key: str, with_data: bool = False) -> Survey:
        """Each replica answers only in this term, so this also proves that no later one has begun."""
        while True:
            view = shard.view or await self._primary.view(shard)
            requests = dict.fromkeys(view.sources, Lookup(key))
            if with_data:
                requests[self._primary.node] = Lookup(key, with_data=True)
            answers = await self._tasks.poll(requests)
            # Once the shard is level, its earlier replicas may drop their copies.
            if shard.view is view:
                return self._read(view, granted(answers))

    def _read(self, view: View, found: dict[str, Found]) -> Survey:
        stamps = {node: each.row.stamp for node, each in found.items() if each.row}
        newest = view.newest(stamps)
        row = next((each.row for each in found.values() if each.row and each.row.stamp == newest), None)
        version = row and row.version
        holders = [
            n for n, each in found.items() if each.row and each.row.version == version and not each.hollow
        ]
        data = found[self._primary.node].data if self._primary.node in holders else None
        return Survey(view, found, row, view.settled(stamps, newest), holders, data)

    async def _fetch(self, survey: Survey) -> bool:
        """Gets a small object's bytes into the survey, from a holder whose copy is good."""
        assert survey.row
        while survey.data is None and survey.holders:
            found = await self._tasks.ask(survey.holders[0], Lookup(survey.row.key, with_data=True))
            if not found.row or found.row.version != survey.row.version:
                raise Refused(Failure.RETRY, "The object changed or moved while it was read.")
            survey.data = found.data
            if found.hollow:
                del survey.holders[0]
        return survey.data is not None

    def _unreadable(self, shard: Shard, key: str) -> Refused:
        present = self._primary.layout.present
        if away := [self._primary.name(n) for n in peering.holders(shard.lineage) if n not in present]:
            reason = f"No good copy of {key!r} is at hand; it waits for {' or '.join(away)}."
            return Refused(Failure.UNAVAILABLE, reason)
        return Refused(
            Failure.DAMAGED, f"Every copy of {key!r} is damaged or lost; put it again, or delete it."
        )

    async def settle(self, shard: Shard, key: str, *, repair: bool = False) -> Survey:
        """Makes the key's value safe to show, and with `repair` copies its bytes too. Hold the key's turn.

        A replica may be left hollow, knowing the value but lacking its bytes, so that a read need not wait
        for a large copy or for room on a disk.
        """
        survey = await self.survey(shard, key)
        row = survey.live
        urgent = not survey.settled and len(survey.holders) < min(2, len(shard.replicas))
        delivering = row and survey.lacking and (repair or urgent) and await self._bring(survey)
        if survey.settled and not delivering:
            return survey
        stamp = self._primary.next_stamp()
        if survey.row:
            survey.row = replace(survey.row, stamp=stamp)
        else:
            now_ms = self._primary.now_ms
            survey.row = Row(key, stamp, stamp, True, 0, 0, b"", now_ms, (), shard.lineage.collected)
        bare, filled = Save(survey.row, None, True), Save(survey.row, survey.data, True)
        saved = await self._save(shard, {n: bare if n in survey.holders else filled for n in shard.replicas})
        others = [node for node in survey.holders if node not in saved]
        survey.holders = [node for node, done in saved.items() if not done.hollow] + others
        survey.settled = True
        return survey

    async def _bring(self, survey: Survey) -> bool:
        """Readies the bytes for the replicas that lack them, and says whether any of them can take them."""
        assert survey.row
        if survey.row.file:
            return await self.stage(survey, throttled=False)
        if self._primary.full.issuperset(survey.lacking):
            answers = await self._tasks.poll(dict.fromkeys(survey.lacking, Room(survey.row.size)))
            if all(isinstance(answer, Refusal) for answer in answers.values()):
                return False
        return await self._fetch(survey)

    async def stage(self, survey: Survey, *, throttled: bool) -> bool:
        assert survey.row
        if not survey.holders:
            return False
        pull = Pull(survey.row.file, survey.row.size, survey.row.crc32, tuple(survey.holders), throttled)
        answers = await self._tasks.poll(dict.fromkeys(survey.lacking, pull))
        for node, answer in answers.items():
            if isinstance(answer, Refusal) and answer.failure == Failure.RETRY:
                raise Refused(answer.failure, answer.reason)
            if isinstance(answer, Refusal) and answer.failure == Failure.FULL:
                self._primary.full.add(node)
        return any(isinstance(answer, Done) for answer in answers.values())

    async def _save(self, shard: Shard, saves: dict[str, Save]) -> dict[str, Done]:
        answers = await self._tasks.poll(saves)
        for node, answer in answers.items():
            if isinstance(answer, Refusal):
                self._primary.suspect(shard)
            elif answer.full:
                self._primary.full.add(node)
            else:
                self._primary.full.discard(node)
                self._room_heard_at[node] = self._tasks.now
        if saves[self._primary.node].row.deleted and not shard.has_tombstones:
            shard.has_tombstones = True
            self._primary.work.fire()
        return granted(answers)

    async def write(self, write: Write) -> Row:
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
        try:
            return await self._tasks.holding(write.key, lambda: self._apply(shard, write, staged))
        except Refused as refused:
            if refused.refusal.failure != Failure.RETRY:
                await self._tasks.poll(dict.fromkeys(shard.replicas, Discard(write.file)))
            raise

    async def _apply(
        self, shard: Shard, write: Write, staged: dict[str, Done | Refusal] | None = None
    ) -> Row:
        if shard.view and shard.view.level:
            row = (await self._tasks.ask(self._primary.node, Lookup(write.key))).row
        else:
            row = (await self.survey(shard, write.key)).row
        if self._verdict(shard, write, row):
            # To answer without writing is to read.
            row = (await self.settle(shard, write.key)).row
            verdict = self._verdict(shard, write, row)
            if isinstance(verdict, Refused):
                raise verdict
            if verdict:
                return verdict
        if staged:
            granted(staged)
        elif not write.delete and (doubtful := self._short_of_room(shard)):
            await self._tasks.ask_each(doubtful, Room(write.size))
        new = self._successor(shard, write, row)
        await self._save(shard, dict.fromkeys(shard.replicas, Save(new, write.data)))
        return new

    def _short_of_room(self, shard: Shard) -> list[str]:
        """The replicas to ask first, so that a put that one refuses is on none."""
        full, heard_at, since = self._primary.full, self._room_heard_at, self._tasks.now - _ROOM_TRUSTED_S
        return [node for node in shard.replicas if node in full or heard_at.get(node, since) <= since]

    def _verdict(self, shard: Shard, write: Write, row: Row | None) -> Row | Refused | None:
        """The answer to a write that must not be applied."""
        for its_id, version in row.writes if row else ():
            if its_id == write.id:
                time_ms = row.time_ms if row and row.version == version else 0
                return Row(
                    write.key, version, version, write.delete, write.size, write.crc32, b"", time_ms, (), b""
                )
        if not write.retry_after and write.id in self._retried:
            return Refused(Failure.RETRY, "A later attempt at this write has overtaken this one.")
        if write.retry_after and (row.forgotten if row else shard.lineage.collected) > write.retry_after:
            reason = (
                f"The write to {write.key!r} was interrupted, and it is too late to tell if it was applied."
            )
            return Refused(Failure.UNAVAILABLE, reason)
        version = row.version if row and not row.deleted else b""
        if write.if_version is not None and write.if_version != version:
            state = f"has the version {version.hex()}" if version else "does not exist"
            return Refused(Failure.CONFLICT, f"The object {write.key!r} {state}, so it was left as it is.")
        return _not_found(write.key) if write.delete and not version else None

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


def _not_found(key: str) -> Refused:
    return Refused(Failure.NOT_FOUND, f"There is no object {key!r}.")
