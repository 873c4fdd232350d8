"""Reading one key, and bringing its copies into agreement, on its shard's primary."""

from dataclasses import dataclass

from msgspec.structs import replace

from sheepgroup.store.core import peering
from sheepgroup.store.core.primary import Primary
from sheepgroup.store.core.shard import Shard, View
from sheepgroup.store.core.tasks import granted
from sheepgroup.store.messages import (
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

_ROOM_TRUSTED_S = 1.0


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
    def __init__(self, primary: Primary) -> None:
        self._primary = primary
        self._tasks = primary.tasks
        self.in_doubt: set[str] = set()
        """Keys with a failed write in this term, which may be on any replica, or on its way to one."""
        self._room_heard_at: dict[str, float] = {}

    async def get(self, key: str, with_data: bool) -> Survey:
        shard = self._primary.shard(key)
        survey = await self.survey(shard, key, with_data)
        if not survey.settled:
            survey = await self._tasks.holding(key, lambda: self.settle(shard, key))
        if not (row := survey.live):
            raise not_found(key)
        if survey.view.level and survey.lacking:
            self._primary.suspect(shard)
        if with_data and not (survey.holders if row.file else await self._fetch(survey)):
            raise self._unreadable(shard, key)
        return survey

    async def survey(self, shard: Shard, key: str, with_data: bool = False, bar: bytes = b"") -> Survey:
        """Each replica answers only in this term, so this also proves that no later one has begun."""
        while True:
            view = shard.view or await self._primary.view(shard)
            requests = dict.fromkeys(view.sources, Lookup(key, bar=bar))
            if with_data:
                requests[self._primary.node] = Lookup(key, with_data=True)
            answers = await self._tasks.poll(requests)
            # Once the shard is level, its earlier replicas may drop their copies.
            if shard.view is view:
                return self._read(view, granted(answers))

    def _read(self, view: View, found: dict[str, Found], stamp: bytes | None = None) -> Survey:
        stamps = {node: each.row.stamp for node, each in found.items() if each.row}
        newest = view.newest(stamps) if stamp is None else stamp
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
        if away := [self._primary.name(n) for n in peering.absent(shard.lineage, self._primary.layout)]:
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
        survey = await self.survey(shard, key, bar=self._primary.clock if key in self.in_doubt else b"")
        urgent = not survey.settled and len(survey.holders) < min(2, len(shard.replicas))
        delivering = survey.lacking and (repair or urgent) and await self._bring(survey)
        if urgent and not delivering and (undo := self._before_failed_put(survey)):
            alone, survey = undo
            if survey.lacking:
                await self._bring(survey)
            await self._write_back(shard, key, survey, first=alone)
        elif delivering or not survey.settled:
            await self._write_back(shard, key, survey)
        self.in_doubt.discard(key)
        return survey

    def _before_failed_put(self, survey: Survey) -> tuple[str, Survey] | None:
        """If a put reached only one node, and was never acknowledged or shown: that node, and the old value.

        Such a put whose bytes cannot be copied must not take the place of the good copies.
        """
        rows = {node: each.row for node, each in survey.found.items() if each.row}
        having = [node for node, row in rows.items() if survey.live and row.version == survey.live.version]
        if len(having) != 1:
            return None
        floor = survey.view.floor({node: row.stamp for node, row in rows.items()})
        earlier = self._read(survey.view, survey.found, floor)
        if floor == rows[having[0]].stamp or (earlier.live and not earlier.holders):
            return None
        return having[0], earlier

    async def _write_back(self, shard: Shard, key: str, survey: Survey, first: str = "") -> None:
        stamp = self._primary.next_stamp()
        if survey.row:
            survey.row = replace(survey.row, stamp=stamp)
        else:
            now_ms = self._primary.now_ms
            survey.row = Row(key, stamp, stamp, True, 0, 0, b"", now_ms, (), shard.lineage.collected)
        bare, filled = Save(survey.row, None, True), Save(survey.row, survey.data, True)
        saves = {node: bare if node in survey.holders else filled for node in shard.replicas}
        # An undone put must be gone before its successor is anywhere else, or it might yet be shown.
        saved = await self.save(shard, key, {first: saves.pop(first)}) if first in saves else {}
        saved |= await self.save(shard, key, saves)
        others = [node for node in survey.holders if node not in saved]
        survey.holders = [node for node, done in saved.items() if not done.hollow] + others
        survey.settled = True

    async def _bring(self, survey: Survey) -> bool:
        """Readies the bytes for the replicas that lack them, and says whether any of them can take them."""
        assert survey.row
        if survey.row.file:
            return await self.stage(survey, throttled=False)
        if len(survey.holders) == 1 or self._primary.full.issuperset(survey.lacking):
            answers = await self._tasks.poll(dict.fromkeys(survey.lacking, Room(survey.row.size)))
            if not self._any_took(answers):
                return False
        return await self._fetch(survey)

    async def stage(self, survey: Survey, *, throttled: bool) -> bool:
        assert survey.row
        if not survey.holders:
            return False
        pull = Pull(survey.row.file, survey.row.size, survey.row.crc32, tuple(survey.holders), throttled)
        return self._any_took(await self._tasks.poll(dict.fromkeys(survey.lacking, pull)))

    def _any_took(self, answers: dict[str, Done | Refusal]) -> bool:
        for node, answer in answers.items():
            if isinstance(answer, Refusal) and answer.failure == Failure.RETRY:
                raise Refused(answer.failure, answer.reason)
            if isinstance(answer, Refusal) and answer.failure == Failure.FULL:
                self._primary.full.add(node)
        return any(isinstance(answer, Done) for answer in answers.values())

    async def save(self, shard: Shard, key: str, saves: dict[str, Save]) -> dict[str, Done]:
        answers = await self._tasks.poll(saves)
        for node, answer in answers.items():
            if isinstance(answer, Refusal):
                self.in_doubt.add(key)
                self._primary.suspect(shard)
            elif answer.full:
                self._primary.full.add(node)
            else:
                self._primary.full.discard(node)
                self._room_heard_at[node] = self._tasks.now
        if (own := saves.get(self._primary.node)) and own.row.deleted and not shard.has_tombstones:
            shard.has_tombstones = True
            self._primary.work.fire()
        return granted(answers)

    def short_of_room(self, shard: Shard) -> list[str]:
        """The replicas to ask first, so that a put that one refuses is on none."""
        full, heard_at, since = self._primary.full, self._room_heard_at, self._tasks.now - _ROOM_TRUSTED_S
        return [node for node in shard.replicas if node in full or heard_at.get(node, since) <= since]


def not_found(key: str) -> Refused:
    return Refused(Failure.NOT_FOUND, f"There is no object {key!r}.")
