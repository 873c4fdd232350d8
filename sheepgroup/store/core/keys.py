"""Reading one key, and bringing its copies into agreement, on its shard's primary."""

from dataclasses import dataclass

from msgspec.structs import replace

from sheepgroup.store.core import peering
from sheepgroup.store.core.primary import Primary
from sheepgroup.store.core.shard import ReadPlan, Shard
from sheepgroup.store.core.tasks import raise_if_refused
from sheepgroup.store.messages import (
    CheckSpace,
    Done,
    Failure,
    Found,
    Lookup,
    Pull,
    Refusal,
    Refused,
    Row,
    Save,
)

_ROOM_TRUSTED_S = 1.0


@dataclass(slots=True)
class KeyState:
    """What the nodes that were asked have of one key."""

    plan: ReadPlan
    found: dict[str, Found]
    row: Row | None
    consistent: bool
    holders: list[str]
    """The nodes that have the bytes of `row`."""
    data: bytes | None = None

    @property
    def live(self) -> Row | None:
        return self.row if self.row and not self.row.deleted else None

    @property
    def lacking(self) -> list[str]:
        return [node for node in self.plan.replicas if node not in self.holders] if self.live else []


class Keys:
    def __init__(self, primary: Primary) -> None:
        self._primary = primary
        self._tasks = primary.tasks
        self.failed_writes: set[str] = set()
        """Keys with a failed write in this term, which may be on any replica, or on its way to one."""
        self._room_heard_at: dict[str, float] = {}

    async def get(self, key: str, with_data: bool) -> KeyState:
        shard = self._primary.shard(key)
        state = await self.read_state(shard, key, with_data)
        if not state.consistent:
            state = await self._tasks.with_lock(key, lambda: self.read_repair(shard, key))
        if not (row := state.live):
            raise not_found(key)
        if state.plan.in_sync and state.lacking:
            self._primary.request_compare(shard)
        if with_data and not (state.holders if row.file else await self._fetch(state)):
            raise self._unreadable(shard, key)
        return state

    async def read_state(
        self, shard: Shard, key: str, with_data: bool = False, reject_through: bytes = b""
    ) -> KeyState:
        """Asks the shard's nodes for the key.

        A node answers only while it is in this term, so a result also proves that no later term has taken
        writes.
        """
        while True:
            plan = shard.plan or await self._primary.plan(shard)
            requests = dict.fromkeys(plan.sources, Lookup(key, reject_through=reject_through))
            if with_data:
                requests[self._primary.node] = Lookup(key, with_data=True)
            answers = await self._tasks.poll(requests)
            # If recovery finished meanwhile, the former replicas may have dropped their copies, so ask again.
            if shard.plan is plan:
                return self._read(plan, raise_if_refused(answers))

    def _read(self, plan: ReadPlan, found: dict[str, Found], stamp: bytes | None = None) -> KeyState:
        stamps = {node: each.row.stamp for node, each in found.items() if each.row}
        newest = plan.newest(stamps) if stamp is None else stamp
        row = next((each.row for each in found.values() if each.row and each.row.stamp == newest), None)
        version = row and row.version
        holders = [
            n for n, each in found.items() if each.row and each.row.version == version and not each.missing
        ]
        data = found[self._primary.node].data if self._primary.node in holders else None
        return KeyState(plan, found, row, plan.consistent(stamps, newest), holders, data)

    async def _fetch(self, state: KeyState) -> bool:
        """Fetches a small object's bytes into `state.data`, and says whether any holder had a good copy."""
        assert state.row
        while state.data is None and state.holders:
            found = await self._tasks.ask(state.holders[0], Lookup(state.row.key, with_data=True))
            if not found.row or found.row.version != state.row.version:
                raise Refused(Failure.RETRY, "The object changed or moved while it was read.")
            state.data = found.data
            if found.missing:
                del state.holders[0]
        return state.data is not None

    def _unreadable(self, shard: Shard, key: str) -> Refused:
        if away := [self._primary.name(n) for n in peering.absent(shard.history, self._primary.layout)]:
            reason = f"No good copy of {key!r} is at hand; it waits for {' or '.join(away)}."
            return Refused(Failure.UNAVAILABLE, reason)
        return Refused(
            Failure.DAMAGED, f"Every copy of {key!r} is damaged or lost; put it again, or delete it."
        )

    async def read_repair(self, shard: Shard, key: str, *, copy_bytes: bool = False) -> KeyState:
        """Makes the replicas agree on the key, so that its value is safe to show. Hold the key's lock.

        Without `copy_bytes` a replica may get only the row, and be marked as missing the bytes. That way a
        read need not wait for a large copy, or for room on a disk.
        """
        state = await self.read_state(
            shard, key, reject_through=self._primary.clock if key in self.failed_writes else b""
        )
        urgent = not state.consistent and len(state.holders) < min(2, len(shard.replicas))
        delivering = state.lacking and (copy_bytes or urgent) and await self._prepare_bytes(state)
        if urgent and not delivering and (undo := self._before_failed_put(state)):
            alone, state = undo
            if state.lacking:
                await self._prepare_bytes(state)
            await self._write_back(shard, key, state, first=alone)
        elif delivering or not state.consistent:
            await self._write_back(shard, key, state)
        self.failed_writes.discard(key)
        return state

    def _before_failed_put(self, state: KeyState) -> tuple[str, KeyState] | None:
        """If the newest put reached one node only and was never acknowledged: that node, and the value
        before.

        It is used to undo such a put when its bytes cannot be copied, so that it does not replace good
        copies.
        """
        rows = {node: each.row for node, each in state.found.items() if each.row}
        having = [node for node, row in rows.items() if state.live and row.version == state.live.version]
        if len(having) != 1:
            return None
        greatest_acknowledged = state.plan.greatest_acknowledged(
            {node: row.stamp for node, row in rows.items()}
        )
        earlier = self._read(state.plan, state.found, greatest_acknowledged)
        if greatest_acknowledged == rows[having[0]].stamp or (earlier.live and not earlier.holders):
            return None
        return having[0], earlier

    async def _write_back(self, shard: Shard, key: str, state: KeyState, first: str = "") -> None:
        stamp = self._primary.next_stamp()
        if state.row:
            state.row = replace(state.row, stamp=stamp)
        else:
            now_ms = self._primary.date_ms
            state.row = Row(key, stamp, stamp, True, 0, 0, b"", now_ms, (), shard.history.collected)
        bare, filled = Save(state.row, None, True), Save(state.row, state.data, True)
        saves = {node: bare if node in state.holders else filled for node in shard.replicas}
        # Overwrite an undone put first. If that fails after others have the new row, the put might yet be
        # shown.
        saved = await self.save(shard, key, {first: saves.pop(first)}) if first in saves else {}
        saved |= await self.save(shard, key, saves)
        others = [node for node in state.holders if node not in saved]
        state.holders = [node for node, done in saved.items() if not done.missing] + others
        state.consistent = True

    async def _prepare_bytes(self, state: KeyState) -> bool:
        """Gets the bytes ready for the replicas that lack them, and says whether any can take them."""
        assert state.row
        if state.row.file:
            return await self.stage(state, throttled=False)
        if len(state.holders) == 1 or self._primary.full.issuperset(state.lacking):
            answers = await self._tasks.poll(dict.fromkeys(state.lacking, CheckSpace(state.row.size)))
            if not self._any_took(answers):
                return False
        return await self._fetch(state)

    async def stage(self, state: KeyState, *, throttled: bool) -> bool:
        assert state.row
        if not state.holders:
            return False
        pull = Pull(state.row.file, state.row.size, state.row.crc32, tuple(state.holders), throttled)
        return self._any_took(await self._tasks.poll(dict.fromkeys(state.lacking, pull)))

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
                self.failed_writes.add(key)
                self._primary.request_compare(shard)
            elif answer.full:
                self._primary.full.add(node)
            else:
                self._primary.full.discard(node)
                self._room_heard_at[node] = self._tasks.now
        if (own := saves.get(self._primary.node)) and own.row.deleted and not shard.has_tombstones:
            shard.has_tombstones = True
            self._primary.work.fire()
        return raise_if_refused(answers)

    def short_of_room(self, shard: Shard) -> list[str]:
        """The replicas that may be full. A put asks them first, so that a refused put is on no replica."""
        full, heard_at, since = self._primary.full, self._room_heard_at, self._tasks.now - _ROOM_TRUSTED_S
        return [node for node in shard.replicas if node in full or heard_at.get(node, since) <= since]


def not_found(key: str) -> Refused:
    return Refused(Failure.NOT_FOUND, f"There is no object {key!r}.")
