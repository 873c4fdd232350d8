"""The failure detector: drops members that are dead or stuck. A mistake costs an epoch, never safety."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import NoReturn

from sheepgroup.driver import Departure, Incarnation
from sheepgroup_drivers.port_monitor import PortMonitor, probe_port
from sheepgroup_drivers.zookeeper import membership as rules
from sheepgroup_drivers.zookeeper.lease import Lease
from sheepgroup_drivers.zookeeper.reader import Reader
from sheepgroup_drivers.zookeeper.records import MemberInfo
from sheepgroup_drivers.zookeeper.session import Put, Wakeup
from sheepgroup_drivers.zookeeper.stream import Stream
from sheepgroup_drivers.zookeeper.tree import Snapshot, Tree

log = logging.getLogger(__name__)

DEFER_S = 0.05
"""Reads that are not urgent wait this long after a view, so as not to delay the new epoch's messages."""
PING_S = 0.1
"""The least time that a member whose port refuses connections gets to answer a ping."""
LONG_PING_S = 1.0
"""The same, if no member's port has accepted a connection yet: the fault may then be this node's."""


class FailureDetector:
    def __init__(self, tree: Tree, stream: Stream, reader: Reader, lease: Lease) -> None:
        self._tree, self._stream, self._reader, self._lease = tree, stream, reader, lease
        self._suspects: dict[Incarnation, Departure] = {}
        self._suspicion = Wakeup()
        self._new_view = Wakeup()
        self._has_reached_a_port = False
        self._unreachable: set[Incarnation] = set()
        """Members that live although their ports refuse this node."""

    def suspect(self, member: Incarnation, departure: Departure) -> None:
        self._suspects.setdefault(member, departure)
        self._suspicion.set()

    def on_view(self) -> None:
        self._unreachable.intersection_update(self._stream.view.members)
        self._new_view.set()

    def notices(self) -> list[str]:
        return [
            _unreachable_notice(info)
            for info in self._stream.view.infos
            if info.incarnation in self._unreachable
        ]

    async def drop_suspects(self) -> NoReturn:
        while True:
            await self._suspicion.wait()
            suspects, self._suspects = self._suspects, {}
            me, assumed = self._stream.member, Snapshot.assumed(self._stream.view)
            # Several members may fall silent together, and only a fresh snapshot puts them in one view.
            quick = set(suspects.values()) == {Departure.GONE}
            if quick:
                self._reader.expect_own_entry()
            if not (quick and await self._tree.try_to_drop(me, suspects, assumed)):
                await self._tree.drop(me, suspects)
            if rules.reads_packs(self._stream.view):
                self._reader.catch_up()

    async def answer_pings(self, renew: Callable[[], None]) -> NoReturn:
        session_node, wakeup = self._tree.layout.session_node(self._stream.member), Wakeup()
        while stat := await self._tree.session.stat(session_node, wakeup):
            if stat.version:
                renew()
            await wakeup.wait()
        self._lease.revoke()
        await self._reader.learn_why_dropped()

    async def watch_neighbour(self) -> NoReturn:
        stream = self._stream
        while True:
            watched = rules.watched_member(stream.view, stream.member)
            async with asyncio.TaskGroup() as tasks:
                watches = (self._watch_session, self._watch_writes, self._watch_port)
                running = [tasks.create_task(watch(watched)) for watch in watches if watched]
                while rules.watched_member(stream.view, stream.member) == watched:
                    await self._new_view.wait()
                for task in running:
                    task.cancel()

    async def _watch_session(self, watched: MemberInfo) -> None:
        wakeup = Wakeup()
        await asyncio.sleep(DEFER_S)
        while await self._tree.session.stat(self._tree.layout.session_node(watched.incarnation), wakeup):
            await wakeup.wait()
            await asyncio.sleep(DEFER_S)
        # Its session has ended. The snapshot that the drop takes will show why, or that it is out already.
        self._suspicion.set()

    async def _watch_writes(self, watched: MemberInfo) -> None:
        """Suspects a member that stops writing: kazoo's thread keeps a stuck daemon's session alive."""
        version, self._lease.watched_length_s = None, watched.lease_s
        await asyncio.sleep(DEFER_S)
        # Its previous watcher may have been stuck too, so it may already have been silent for a lease.
        wrote_at = asked_at = time.monotonic() - watched.lease_s
        while True:
            asked_before, asked_at = asked_at, time.monotonic()
            stat = await self._tree.session.stat(self._tree.layout.fence(watched.incarnation))
            if not stat:
                self._suspicion.set()
                return
            if stat.version != version:
                version = stat.version
                wrote_at = self._lease.to_local_time(stat.mtime, asked_before, time.monotonic())
            remaining_s = watched.lease_s - self._lease.observed_s(wrote_at, asked_at)
            if remaining_s <= 0:
                self.suspect(watched.incarnation, Departure.SILENT)
                return
            await asyncio.sleep(min(remaining_s, watched.lease_s / 2))

    async def _watch_port(self, watched: MemberInfo) -> None:
        reached, monitor = False, PortMonitor(watched.host, watched.port, self._lease.session_s)
        while self._may_probe(watched):
            answer = await monitor.wait()
            if answer is False and reached:
                self.suspect(watched.incarnation, Departure.GONE)
                return
            if answer is False:
                await self._probe_all()
            reached |= bool(answer)
            self._has_reached_a_port |= reached

    def _may_probe(self, info: MemberInfo) -> bool:
        return not info.probe_exempt and info.incarnation not in self._unreachable

    async def _probe_all(self) -> None:
        """Probes every member's port, so that all the dead are dropped in one view, as after a power cut.

        A port that never accepted a connection may be behind a firewall, so its member is pinged first.
        """
        infos = [
            info
            for info in self._stream.view.infos
            if info.incarnation != self._stream.member and self._may_probe(info)
        ]
        answers = await asyncio.gather(*(probe_port(info.host, info.port, PING_S) for info in infos))
        refusing = [info for info, answer in zip(infos, answers, strict=True) if answer is False]
        self._has_reached_a_port |= any(answers)
        least_s = PING_S if self._has_reached_a_port else LONG_PING_S
        replies = await asyncio.gather(*(self._answers_ping(info, least_s) for info in refusing))
        for info, alive in zip(refusing, replies, strict=True):
            if alive:
                self._unreachable.add(info.incarnation)
                log.warning("%s", _unreachable_notice(info))
            else:
                self.suspect(info.incarnation, Departure.GONE)

    async def _answers_ping(self, info: MemberInfo, least_s: float) -> bool:
        """Pings a member by writing to its session znode. It is alive if it then writes to its fence."""
        session, layout = self._tree.session, self._tree.layout
        began = time.monotonic()
        ping = await session.commit(Put(layout.session_node(info.incarnation), b""))
        if ping.failed:
            return False
        # An answer takes a few round trips, each about as slow as the ping's.
        await asyncio.sleep(min(least_s + 8 * (time.monotonic() - began), info.lease_s / 2))
        fence = await session.stat(layout.fence(info.incarnation))
        return bool(fence and fence.mzxid > ping.results[0].mzxid)


def _unreachable_notice(info: MemberInfo) -> str:
    return (
        f"{info.name} is alive, but {info.host} refuses this node's connections to port {info.port}: "
        "check its address and the firewall."
    )
