"""Background work on served shards: bring the replicas in sync, drop stray copies, collect tombstones."""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from sheepgroup.store.core import peering
from sheepgroup.store.core.keys import Keys, KeyState
from sheepgroup.store.core.primary import Primary
from sheepgroup.store.core.shard import Findings, ReadPlan, Shard
from sheepgroup.store.core.tasks import Signal
from sheepgroup.store.core.throttle import Throttle
from sheepgroup.store.messages import (
    Collect,
    Refusal,
    Refused,
    Release,
    Row,
    SaveHistories,
    ScanShard,
    ScanTombstones,
    Stamps,
)

LISTING = sentinel("LISTING")
"""The lock that a listing holds, so that no copy is dropped while it is being listed."""

_WORKERS = 4
_KEYS_AT_ONCE = 32
_LEAST_COST_BYTES = 32 << 10
"""The least that the throttle charges for an object, since a small one costs mostly seeks and syncs."""
_LEAST_SLEEP_S = 0.02
_MAX_BACKOFF_S = 30.0


@dataclass(slots=True)
class RecoveryTotals:
    """What recovery has copied in all terms since the process started."""

    objects: int = 0
    size: int = 0


class Recovery:
    page_rows = 1000

    def __init__(self, primary: Primary, keys: Keys, totals: RecoveryTotals) -> None:
        self._totals = totals
        self._primary, self._keys, self._tasks = primary, keys, primary.tasks
        self.passed = Signal(self._tasks)
        self.repaired = 0
        self._moved_bytes = 0
        self._moving_since = 0.0
        self._throttle = Throttle(primary.options.recovery_bytes_per_s, lambda: self._tasks.now)
        self._workers = 0
        self._collecting = False

    def seconds_for(self, size: int) -> float:
        """How long so many bytes take at the rate so far; 0 if there is no rate yet."""
        return size * (self._tasks.now - self._moving_since) / self._moved_bytes if self._moved_bytes else 0

    async def run(self) -> None:
        """Starts the shards that are due, those with the fewest copies first."""
        shards = self._primary.shards.values()
        while True:
            if not self._collecting and any(shard.has_tombstones for shard in shards):
                self._collecting = True
                self._tasks.spawn(self._collect_all())
            waiting = [(shard.due, shard) for shard in shards if shard.due is not None and not shard.busy]
            due = sorted((s for time, s in waiting if time <= self._tasks.now), key=lambda s: s.copies)
            for shard in due[: _WORKERS - self._workers]:
                self._workers += 1
                shard.busy, shard.deferred, shard.due = True, False, None
                self._tasks.spawn(self._recover(shard))
                self._primary.note_change()
            await self._primary.work.wait(min((t for t, _ in waiting if t > self._tasks.now), default=None))

    async def _recover(self, shard: Shard) -> None:
        findings = Findings()
        compare, shard.needs_compare = shard.needs_compare, False
        try:
            if compare:
                await self._compare(shard, findings)
            if not findings.degraded:
                await self._finish(shard, findings)
        except Refused as refused:
            findings.problem = refused.refusal.reason
        if findings.problem:
            shard.needs_compare, shard.failures = True, shard.failures + 1
            backoff_s = min(0.05 * 2 ** min(shard.failures, 20), _MAX_BACKOFF_S)
            shard.due = shard.due or self._tasks.now + backoff_s
        else:
            shard.failures = shard.bytes_left = 0
        shard.busy, shard.findings, shard.passes = False, findings, shard.passes + 1
        self._workers -= 1
        self.passed.fire()
        self._primary.note_change()
        self._primary.work.fire()

    async def _compare(self, shard: Shard, findings: Findings) -> None:
        plan, after = await self._primary.plan(shard), ""
        while True:
            pages = await self._tasks.ask_each(plan.sources, ScanShard(shard.number, after, self.page_rows))
            through = nearest(page.through for page in pages.values())
            keys = _keys_to_recover(plan, pages, through, findings)
            for start in range(0, len(keys), _KEYS_AT_ONCE):
                batch = keys[start : start + _KEYS_AT_ONCE]
                for outcome in await self._tasks.join(
                    self._recover_key(shard, key, findings) for key in batch
                ):
                    if isinstance(outcome, Refusal):
                        raise Refused(outcome.failure, outcome.reason)
            if through is None:
                return
            after = through

    async def _recover_key(self, shard: Shard, key: str, findings: Findings) -> None:
        before = await self._keys.read_state(shard, key)
        copying = len(before.lacking) if before.holders else 0
        if before.live and copying:
            if not self._moved_bytes:
                self._moving_since = self._tasks.now
            if before.live.file:
                # Copy without the key's lock, so that a slow copy holds up no write.
                await self._tasks.with_lock(shard, lambda: self._keys.stage(before, throttled=True))
            else:
                await self._pace(copying * max(before.live.size, _LEAST_COST_BYTES))
        after = await self._tasks.with_lock(key, lambda: self._keys.read_repair(shard, key, copy_bytes=True))
        if after.live:
            self._count(shard, after, after.live.size * max(copying - len(after.lacking), 0), findings)
            if copying > len(after.lacking):
                self.repaired += 1
                self._totals.objects += 1

    def _count(self, shard: Shard, state: KeyState, moved_bytes: int, findings: Findings) -> None:
        findings.objects += 1
        self._moved_bytes += moved_bytes
        self._totals.size += moved_bytes
        shard.bytes_left = max(shard.bytes_left - moved_bytes, 0)
        if state.live and not state.holders:
            shard.unreadable_keys.add(state.live.key)
            findings.unreadable += 1
        elif state.lacking:
            findings.degraded += 1
            names = ", ".join(map(self._primary.name, state.lacking))
            why = "its disk is full" if self._primary.full.intersection(state.lacking) else "a copy failed"
            findings.problem = f"Recovery cannot copy to {names}: {why}."

    async def _pace(self, size: int) -> None:
        if (wait_s := self._throttle.reserve(size)) > _LEAST_SLEEP_S:
            await self._tasks.sleep(wait_s)

    async def _finish(self, shard: Shard, findings: Findings) -> None:
        primary = self._primary
        if shard.plan and not shard.plan.in_sync:
            shard.plan, shard.copies = (
                ReadPlan(shard.replicas, shard.replicas, in_sync=True),
                len(shard.replicas),
            )
        # An absent node may have the only good copy of an unreadable object.
        may_find_copy = findings.unreadable and peering.absent(shard.history, primary.layout)
        if shard.history.last_clean != primary.term.number:
            if may_find_copy or not peering.may_become_clean(shard.history, primary.layout.copies):
                return
            clean = peering.marked_clean(shard.history)
            await self._tasks.ask_each(shard.replicas, SaveHistories({shard.number: clean}))
            shard.history = clean
        while shard.strays:
            release = Release(shard.number, shard.history)
            done = await self._tasks.with_lock(LISTING, lambda: self._tasks.ask(shard.strays[0], release))  # noqa: B023
            if not done.more:
                del shard.strays[0]

    async def _collect_all(self) -> None:
        """Drops old tombstones, but only in clean shards, where no old row can bring a key back."""
        primary = self._primary
        while shards := [shard for shard in primary.shards.values() if shard.has_tombstones]:
            await self._tasks.sleep(min(max(primary.options.tombstone_s / 4, 0.2), 60))
            for shard in shards:
                if shard.plan and shard.history.last_clean == primary.term.number:
                    await self._tasks.join([self._collect(shard)])
        self._collecting = False

    async def _collect(self, shard: Shard) -> None:
        before_ms = self._primary.date_ms - self._primary.options.tombstone_s * 1000
        while True:
            page = await self._tasks.ask(self._primary.node, ScanTombstones(shard.number, _KEYS_AT_ONCE))
            shard.has_tombstones = bool(page.rows)
            old = [row for row in page.rows if row.time_ms <= before_ms]
            await self._pace(len(old) * _LEAST_COST_BYTES)
            if not old or any(await self._tasks.join(self._forget(shard, row) for row in old)):
                return

    async def _forget(self, shard: Shard, tombstone: Row) -> None:
        async def locked() -> None:
            row = (await self._keys.read_repair(shard, tombstone.key)).row
            if row and row.version == tombstone.version:
                shard.history = replace(shard.history, collected=max(shard.history.collected, row.stamp))
                try:
                    await self._tasks.ask_each(shard.replicas, Collect(row.key, row.stamp))
                except Refused:
                    self._primary.request_compare(shard)
                    raise

        await self._tasks.with_lock(tombstone.key, locked)


def nearest(throughs: Iterable[str | None]) -> str | None:
    """The key up to which all of several pages are complete; None if all have reached the end."""
    return min((key for key in throughs if key is not None), default=None)


def _keys_to_recover(
    plan: ReadPlan, pages: dict[str, Stamps], through: str | None, findings: Findings
) -> list[str]:
    """The keys whose copies differ or lack their bytes. The other objects are counted in `findings`."""
    first, *others = pages.values()
    if all(page == first for page in others) and plan.in_sync and not any(e[3] for e in first.entries):
        findings.objects += sum(not deleted for _, _, deleted, _ in first.entries)
        return []
    stamps: dict[str, dict[str, bytes]] = {}
    missing_keys, tombstones = set(), set()
    for node, page in pages.items():
        for key, stamp, deleted, missing in page.entries:
            if through is None or key <= through:
                stamps.setdefault(key, {})[node] = stamp
                if missing and node in plan.replicas:
                    missing_keys.add(key)
                if deleted:
                    tombstones.add(stamp)
    keys = []
    for key, its_stamps in stamps.items():
        newest = plan.newest(its_stamps)
        if key in missing_keys or not plan.consistent(its_stamps, newest):
            keys.append(key)
        elif newest and newest not in tombstones:
            findings.objects += 1
    return keys
