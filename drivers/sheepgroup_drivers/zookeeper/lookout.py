"""Finds the members that have died or stuck, and drops them. A mistake costs an epoch, and never safety."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import NoReturn

from sheepgroup.driver import Departure, Incarnation
from sheepgroup_drivers.tripwire import Tripwire, dial
from sheepgroup_drivers.zookeeper import roster as rules
from sheepgroup_drivers.zookeeper.lease import Lease
from sheepgroup_drivers.zookeeper.reader import Reader
from sheepgroup_drivers.zookeeper.records import Seat
from sheepgroup_drivers.zookeeper.session import Bell, Put
from sheepgroup_drivers.zookeeper.stream import Stream
from sheepgroup_drivers.zookeeper.tree import Census, Tree

log = logging.getLogger(__name__)

SETTLE_S = 0.05
"""Reads that can wait keep this far from a view, or its epoch's messages would queue behind them."""
KNOCK_S = 0.1
"""The least time that a member whose port refuses has to show, by a write, that it lives."""
DOUBTFUL_KNOCK_S = 1.0
"""The same when no port at all has taken a connection, so that the fault may well be this node's."""


class Lookout:
    def __init__(self, tree: Tree, stream: Stream, reader: Reader, lease: Lease) -> None:
        self._tree, self._stream, self._reader, self._lease = tree, stream, reader, lease
        self._accused: dict[Incarnation, Departure] = {}
        self._accusation = Bell()
        self._new_view = Bell()
        self._has_reached_a_port = False
        self._unreachable: set[Incarnation] = set()
        """Members that live although their ports refuse this node."""

    def accuse(self, member: Incarnation, departure: Departure) -> None:
        self._accused.setdefault(member, departure)
        self._accusation.ring()

    def on_view(self) -> None:
        self._unreachable.intersection_update(self._stream.roster.members)
        self._new_view.ring()

    def notices(self) -> list[str]:
        return [
            _unreachable_notice(seat)
            for seat in self._stream.roster.seats
            if seat.incarnation in self._unreachable
        ]

    async def drop_the_accused(self) -> NoReturn:
        while True:
            await self._accusation.wait()
            accused, self._accused = self._accused, {}
            me, presumed = self._stream.member, Census.presumed(self._stream.roster)
            # Members that fall silent may do so together, which only a census shows.
            quick = set(accused.values()) == {Departure.GONE}
            if quick:
                self._reader.expect()
            if not (quick and await self._tree.try_to_drop(me, accused, presumed)):
                await self._tree.drop(me, accused)
            if rules.reads_packs(self._stream.roster):
                self._reader.hurry()

    async def answer_knocks(self, renew: Callable[[], None]) -> NoReturn:
        ticket, bell = self._tree.layout.ticket(self._stream.member), Bell()
        while stat := await self._tree.session.stat(ticket, bell):
            if stat.version:
                renew()
            await bell.wait()
        self._lease.revoke()
        await self._reader.learn_why_dropped()

    async def watch_ward(self) -> NoReturn:
        stream = self._stream
        while True:
            ward = rules.ward(stream.roster, stream.member)
            async with asyncio.TaskGroup() as tasks:
                watches = (self._watch_session, self._watch_writes, self._watch_port)
                running = [tasks.create_task(watch(ward)) for watch in watches if ward]
                while rules.ward(stream.roster, stream.member) == ward:
                    await self._new_view.wait()
                for task in running:
                    task.cancel()

    async def _watch_session(self, ward: Seat) -> None:
        bell = Bell()
        await asyncio.sleep(SETTLE_S)
        while await self._tree.session.stat(self._tree.layout.ticket(ward.incarnation), bell):
            await bell.wait()
            await asyncio.sleep(SETTLE_S)
        # Whether it has said goodbye, or has been dropped already, shows when the view is made.
        self._accusation.ring()

    async def _watch_writes(self, ward: Seat) -> None:
        """kazoo's thread keeps a session alive even when the daemon's event loop is stuck."""
        version = None
        await asyncio.sleep(SETTLE_S)
        # The ward may have been stuck all the while that another, stuck too, was to watch it.
        wrote_at = asked_at = time.monotonic() - ward.lease_s
        while True:
            asked_before, asked_at = asked_at, time.monotonic()
            stat = await self._tree.session.stat(self._tree.layout.fence(ward.incarnation))
            if not stat:
                self._accusation.ring()
                return
            if stat.version != version:
                version, wrote_at = stat.version, self._lease.date(stat.mtime, asked_before, time.monotonic())
            remaining_s = ward.lease_s - self._lease.witnessed_s(wrote_at, asked_at)
            if remaining_s <= 0:
                self.accuse(ward.incarnation, Departure.SILENT)
                return
            await asyncio.sleep(min(remaining_s, ward.lease_s / 2))

    async def _watch_port(self, ward: Seat) -> None:
        reached, tripwire = False, Tripwire(ward.host, ward.port, self._lease.length_s)
        while self._may_probe(ward):
            answer = await tripwire.wait()
            if answer is False and reached:
                self.accuse(ward.incarnation, Departure.GONE)
                return
            if answer is False:
                await self._survey()
            reached |= bool(answer)
            self._has_reached_a_port |= reached

    def _may_probe(self, seat: Seat) -> bool:
        return not seat.spared and seat.incarnation not in self._unreachable

    async def _survey(self) -> None:
        """Drops all the dead in one view, as after a power cut.

        A port that never took a connection may be behind a firewall, so its member may first answer a knock.
        """
        seats = [
            s
            for s in self._stream.roster.seats
            if s.incarnation != self._stream.member and self._may_probe(s)
        ]
        answers = await asyncio.gather(*(dial(seat.host, seat.port, KNOCK_S) for seat in seats))
        refusing = [seat for seat, answer in zip(seats, answers, strict=True) if answer is False]
        self._has_reached_a_port |= any(answers)
        least_s = KNOCK_S if self._has_reached_a_port else DOUBTFUL_KNOCK_S
        verdicts = await asyncio.gather(*(self._answers_knock(seat, least_s) for seat in refusing))
        for seat, alive in zip(refusing, verdicts, strict=True):
            if alive:
                self._unreachable.add(seat.incarnation)
                log.warning("%s", _unreachable_notice(seat))
            else:
                self.accuse(seat.incarnation, Departure.GONE)

    async def _answers_knock(self, seat: Seat, least_s: float) -> bool:
        """The answer is a write to its fence, which no other member's knock can imitate or undo."""
        session, layout = self._tree.session, self._tree.layout
        began = time.monotonic()
        knock = await session.commit(Put(layout.ticket(seat.incarnation), b""))
        if knock.failed:
            return False
        # An answer takes a few round trips, each as slow as the knock's.
        await asyncio.sleep(min(least_s + 8 * (time.monotonic() - began), seat.lease_s / 2))
        fence = await session.stat(layout.fence(seat.incarnation))
        return bool(fence and fence.mzxid > knock.results[0].mzxid)


def _unreachable_notice(seat: Seat) -> str:
    return (
        f"{seat.name} is alive, but {seat.host} refuses this node's connections to port {seat.port}: "
        "check its address and the firewall."
    )
