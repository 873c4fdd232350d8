"""Every node that the epoch log has had as a member, and who is meant by a name."""

import asyncio
from dataclasses import dataclass

from sheepgroup.disk.epoch_log import EpochLog
from sheepgroup.errors import InvalidInput, WrongState
from sheepgroup.group.records import Member, NodeId, Record

_RECORDS_AT_ONCE = 200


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
    """Reads the log only when asked, and each record once."""

    def __init__(self, log: EpochLog) -> None:
        self._log = log
        self._nodes: dict[NodeId, KnownNode] = {}
        self._read_through = 0

    async def all(self) -> list[KnownNode]:
        while self._read_through < self._log.served_term:
            self._read_through += 1
            self._take(self._log.entry(self._read_through).record)
            if self._read_through % _RECORDS_AT_ONCE == 0:
                await asyncio.sleep(0)
        return list(self._nodes.values())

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

    def _take(self, record: Record) -> None:
        for member in record.members:
            known = self._nodes.get(member.id)
            stored_data = bool(member.store_address or (known and known.stored_data and not known.removed))
            self._nodes[member.id] = KnownNode(member, stored_data)
        for change in record.changes:
            if (known := self._nodes.get(change.id)) and not record.member(change.id):
                known.removed |= change.kind == "removed"
                known.departure = f"left in epoch {record.epoch} ({change.detail or change.kind})"
