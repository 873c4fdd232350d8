"""The other members as one member sees them: their rings, their FIFOs, and whether they are alive."""

import asyncio
import os
from collections.abc import Callable, Collection

from msgspec import Struct

from sheepgroup.driver import Incarnation
from sheepgroup_drivers.local import fifo
from sheepgroup_drivers.local.folder import Folder
from sheepgroup_drivers.local.ring import Ring


class _Peer(Struct):
    ring: Ring
    fifo: int
    heartbeat: int
    silent_s: float = 0.0


class Peers:
    def __init__(self, folder: Folder, on_death: Callable[[], None]) -> None:
        self._folder, self._on_death = folder, on_death
        self._loop = asyncio.get_running_loop()
        self._live: dict[Incarnation, _Peer] = {}
        self._rings: dict[Incarnation, Ring] = {}
        self.dead: set[Incarnation] = set()

    def watch(self, members: Collection[Incarnation]) -> list[Ring]:
        """Watches exactly these members.

        Returns the rings of those that are alive and were not watched before.
        """
        wanted = set(members)
        for former in self._live.keys() - wanted:
            self._forget(former)
        self.dead &= wanted
        found = [self._connect(member) for member in wanted - self._live.keys() - self.dead]
        return [ring for ring in found if ring]

    def ring_of(self, member: Incarnation) -> Ring | None:
        """Stays mapped until `release`, since a member's last messages are read after its death."""
        if member not in self._rings and (ring := Ring.map(self._folder.ring(member), member)):
            self._rings[member] = ring
        return self._rings.get(member)

    def release(self, keep: Collection[Incarnation]) -> None:
        for former in self._rings.keys() - self._live.keys() - set(keep):
            self._rings.pop(former).close()

    def close(self) -> None:
        self.watch(())
        self.release(())

    def wake(self, member: Incarnation) -> None:
        if peer := self._live.get(member):
            fifo.notify(peer.fifo)

    def wake_all(self) -> None:
        for peer in self._live.values():
            fifo.notify(peer.fifo)

    def slowest_cursor(self, own_cursor: int) -> int:
        return min([own_cursor, *(peer.ring.cursor for peer in self._live.values())])

    def shortest_timeout_s(self, own_s: float) -> float:
        return min([own_s, *(peer.ring.timeout_s for peer in self._live.values())])

    def silent_after(self, watched_s: float) -> list[Incarnation]:
        """Counts `watched_s` more of silence, and returns those with no heartbeat for their own timeout."""
        silent = []
        for member, peer in self._live.items():
            timeout_s = peer.ring.timeout_s  # Read before the heartbeat, since it is written after it.
            heartbeat = peer.ring.heartbeat
            peer.silent_s = peer.silent_s + watched_s if heartbeat == peer.heartbeat else 0.0
            peer.heartbeat = heartbeat
            if peer.silent_s >= timeout_s:
                silent.append(member)
        return silent

    def _connect(self, member: Incarnation) -> Ring | None:
        ring = self.ring_of(member)
        end = fifo.connect(self._folder, member) if ring else None
        if ring is None or end is None:
            self.dead.add(member)
            return None
        self._live[member] = _Peer(ring, end, heartbeat=-1)
        self._loop.add_reader(end, self._died, member)
        return ring

    def _died(self, member: Incarnation) -> None:
        self._forget(member)
        self.dead.add(member)
        self._on_death()

    def _forget(self, member: Incarnation) -> None:
        end = self._live.pop(member).fifo
        self._loop.remove_reader(end)
        os.close(end)
