"""Every node that the epoch log has had as a member, and who is meant by a name."""

import asyncio
from dataclasses import dataclass

from sheepgroup.disk.epoch_log import EpochLog
from sheepgroup.errors import InvalidInput, WrongState
from sheepgroup.group.records import Member, NodeId, Record

_BYTES_AT_ONCE = 128 << 10


@dataclass(slots=True)
class KnownNode:
    member: Member
    """As in its last epoch."""
    stored_data: bool = False
    """Whether it has had a storage node. It may have come back as a witness since."""
    departure: str = ""
    """When and how it left; empty for a member."""
    removed: bool = False


class KnownNodes:
    """Reads each record once, and a long log in parts."""

    def __init__(self, log: EpochLog) -> None:
        self._log = log
        self._nodes: dict[NodeId, KnownNode] = {}
        self._read_through = 0
        self._former: list[Member] | None = None

    async def all(self) -> list[KnownNode]:
        while not self._read_on():
            await asyncio.sleep(0)
        return list(self._nodes.values())

    def former(self) -> list[Member] | None:
        """Those that stored data, are no storage members now and were not removed. None if much is unread."""
        if not self._read_on():
            return None
        if self._former is None:
            self._former = [
                node.member
                for node in self._nodes.values()
                if node.stored_data and not node.removed and (node.departure or not node.member.stores_data)
            ]
        return self._former

    async def find(self, name_or_id: str) -> KnownNode:
        named = [node for node in await self.all() if name_or_id in (node.member.id, node.member.name)]
        found = [node for node in named if not node.removed]
        if by_id := [node for node in found if node.member.id == name_or_id]:
            return by_id[0]
        if len(found) > 1:
            each = "; ".join(f"{node.member.id} {node.departure or 'is a member'}" for node in found)
            raise InvalidInput(f"{len(found)} nodes are called {name_or_id}, so give an id: {each}.")
        if not found:
            raise WrongState(
                f"{name_or_id} has been removed already."
                if named
                else f"This cluster has never had a node {name_or_id}."
            )
        return found[0]

    def _read_on(self) -> bool:
        """Says whether it has reached the end."""
        room = _BYTES_AT_ONCE
        while self._read_through < self._log.served_term and room > 0:
            self._read_through += 1
            entry = self._log.entry(self._read_through)
            self._take(entry.record)
            room -= len(entry.raw)
        return self._read_through >= self._log.served_term

    def _take(self, record: Record) -> None:
        self._former = None
        for member in record.members:
            known = self._nodes.get(member.id)
            stored_data = bool(member.stores_data or (known and known.stored_data and not known.removed))
            self._nodes[member.id] = KnownNode(member, stored_data)
        for change in record.changes:
            if (known := self._nodes.get(change.id)) and not record.member(change.id):
                known.removed |= change.kind == "removed"
                known.departure = f"left in epoch {record.epoch} ({change.detail or change.kind})"
