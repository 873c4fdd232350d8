"""The cluster's znodes: making them, and the transactions that change the view."""

import asyncio
from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from sheepgroup.driver import Departure, DriverError, Incarnation
from sheepgroup_drivers.zookeeper import roster as rules
from sheepgroup_drivers.zookeeper.access import Access
from sheepgroup_drivers.zookeeper.layout import (
    ENTRY_PREFIX,
    GOODBYE_INFIX,
    SEALED_FOLDER,
    Layout,
    Position,
    position_of,
)
from sheepgroup_drivers.zookeeper.records import (
    ENTRY,
    FLOOR,
    MARK,
    TICKET,
    Entry,
    Mark,
    Roster,
    SegmentEnd,
    Ticket,
)
from sheepgroup_drivers.zookeeper.seal import Forged
from sheepgroup_drivers.zookeeper.session import Bell, Check, Create, Delete, Put, Session, Step

HEAD_BYTES = 4096
STEPS_PER_TRANSACTION = 256


class Census(Struct, frozen=True):
    """Who is there now. A change that builds on it fails if the roster has changed since."""

    roster: Roster | None
    version: int
    fenced: set[Incarnation]
    alive: set[Incarnation]
    leaving: set[Incarnation]

    @classmethod
    def presumed(cls, roster: Roster) -> Census:
        """What a census would most likely find. If it would not, the change fails as well."""
        return cls(roster, roster.version, set(roster.members), set(roster.members), set())

    def departures(self) -> dict[Incarnation, Departure]:
        return rules.departures(self.roster, self.alive & self.fenced, self.leaving) if self.roster else {}


def _incarnations(names: Iterable[str]) -> set[Incarnation]:
    return {
        bytes.fromhex(name) for name in names if not name.strip("0123456789abcdef") and len(name) % 2 == 0
    }


class Tree:
    def __init__(self, session: Session, access: Access) -> None:
        self.session = session
        self.access = access
        self.path = session.target.path
        self.layout = Layout(f"{self.path}/{SEALED_FOLDER}")

    async def prepare(self) -> None:
        """Makes what is missing, and closes all to keys that this node lacks, such as a retired one."""
        session, layout, acl = self.session, self.layout, self.access.full
        if not await session.stat(self.path):
            await self._make_path()
        found = set(await self.paths_under(self.path))
        if found and not found & {layout.root, *Layout(self.path).folders}:
            raise DriverError(f"{self.path} in ZooKeeper holds something else's znodes: choose another path.")
        await self._check_keys()
        await session.restrict(self.path, acl)
        if not await session.restrict(layout.root, acl):
            await session.commit(Create(layout.root, b"", acl))
        found = set(await self.paths_under(layout.root))
        missing = [Create(path, b"", acl) for path in (*layout.folders, layout.hint) if path not in found]
        await asyncio.gather(*map(session.commit, missing))
        segments = await self.numbers(layout.queue)
        shared = [layout.roster, *layout.folders, *map(layout.segment, segments), *map(layout.head, segments)]
        await asyncio.gather(*(session.restrict(path, acl) for path in (*shared, layout.hint)))

    async def _check_keys(self) -> None:
        """A node that slept through a rotation must not close the znodes to the key that is now in use."""
        znode = await self.session.get(self.layout.roster)
        for seat in self.open_roster(znode.data).seats if znode else ():
            ticket = self.layout.ticket(seat.incarnation)
            if seat.key_id not in self.access.key_ids and await self.session.stat(ticket):
                raise DriverError(
                    f"This node lacks the cluster key that {seat.name} uses: copy the key file from there."
                )

    async def paths_under(self, *folders: str) -> list[str]:
        return [f"{folder}/{name}" for folder in folders for name in await self.session.children(folder)]

    async def _make_path(self) -> None:
        path = ""
        for name in self.path.split("/")[1:]:
            path += f"/{name}"
            acl = self.access.full if path == self.path else self.access.shared
            if not await self.session.stat(path):
                await self.session.commit(Create(path, b"", acl))

    async def numbers(self, folder: str) -> list[int]:
        names = (name.removeprefix(ENTRY_PREFIX) for name in await self.session.children(folder))
        return sorted(int(name) for name in names if name.isdecimal())

    async def tail(self, segment: int) -> Position | None:
        """Where the segment's next entry will be; None if there is no such segment."""
        stat = await self.session.stat(self.layout.segment(segment))
        # The server counts both creations and deletions in cversion.
        return position_of(segment, (stat.cversion + stat.numChildren) // 2) if stat else None

    async def floor(self, watch: Bell | None = None) -> Position:
        znode = await self.session.get(self.layout.queue, watch)
        return FLOOR.decode(znode.data) if znode and znode.data else 0

    async def hint(self) -> bytes:
        znode = await self.session.get(self.layout.hint)
        try:
            return self.access.sealer.open(b"hint", znode.data if znode else b"")
        except Forged:
            return b""

    async def put_hint(self, writer: Incarnation, hint: bytes) -> None:
        """Does nothing if the writer has been dropped, since the hint may be a later one by now."""
        sealed = self.access.sealer.seal(b"hint", hint)
        await self.session.commit(Check(self.layout.fence(writer)), Put(self.layout.hint, sealed))

    def seal_ticket(self, ticket: Ticket) -> bytes:
        return self.access.sealer.seal(b"ticket " + ticket.seat.incarnation, TICKET.encode(ticket))

    def open_ticket(self, joiner: Incarnation, sealed: bytes) -> Ticket | None:
        try:
            return TICKET.decode(self.access.sealer.open(b"ticket " + joiner, sealed))
        except Forged:
            return None

    def _seal_entry(self, entry: Entry) -> bytes:
        return self.access.sealer.seal(b"entry", ENTRY.encode(entry))

    def open_entry(self, sealed: bytes) -> Entry:
        return ENTRY.decode(self.access.sealer.open(b"entry", sealed))

    def open_roster(self, sealed: bytes) -> Roster:
        if not isinstance(entry := self.open_entry(sealed), Roster):
            raise Forged("It is not a view.")
        return entry

    async def census(self) -> Census:
        # The roster comes first: then a member that it names and the listings lack has really gone.
        znode = await self.session.get(self.layout.roster)
        fences, tickets = await asyncio.gather(
            self.session.children(self.layout.members), self.session.children(self.layout.alive)
        )
        return Census(
            self.open_roster(znode.data) if znode else None,
            znode.stat.version if znode else 0,
            _incarnations(fences),
            _incarnations(tickets),
            self._leavers(tickets),
        )

    def _leavers(self, names: list[str]) -> set[Incarnation]:
        """A goodbye frees a member's locks at once, so it must come from a holder of the key."""
        goodbyes = (name.partition(GOODBYE_INFIX) for name in names if GOODBYE_INFIX in name)
        return {
            member
            for digits, _, proof in goodbyes
            for member in _incarnations([digits])
            if proof in self.access.goodbye_proofs(member)
        }

    def append(self, segment: int, entry: Entry) -> list[Step]:
        """These steps fail if the segment has ended."""
        layout, data = self.layout, self._seal_entry(entry)
        return [
            Put(layout.head(segment), data if len(data) <= HEAD_BYTES else b""),
            Create(f"{layout.segment(segment)}/{ENTRY_PREFIX}", data, self.access.read_only, sequence=True),
        ]

    def _open(self, segment: int) -> list[Step]:
        paths = (self.layout.segment(segment), self.layout.head(segment))
        return [Create(path, b"", self.access.full) for path in paths]

    def view_change(self, census: Census, new: Roster, cursor: Position = 0) -> list[Step]:
        """The view, its entry and its fences change as one: no entry follows the view that drops its writer.

        The view's entry will be at `cursor` or after it, which is where its joiners look.
        """
        new = replace(new, version=census.version + 1 if census.roster else 0)
        layout, acl, data = self.layout, self.access.full, self._seal_entry(new)
        members = set(new.members)
        dropped = {*census.fenced, *(census.roster.members if census.roster else ())} - members
        steps: list[Step] = [
            Put(layout.roster, data, census.version) if census.roster else Create(layout.roster, data, acl)
        ]
        if not census.roster or census.roster.group != new.group:
            steps += [*self._open(new.segment), Put(layout.queue, FLOOR.encode(cursor))]
        steps += [Delete(layout.fence(member)) for member in dropped & census.fenced]
        # With its ticket gone, an incarnation can never be let in again.
        steps += [Delete(layout.ticket(member)) for member in dropped & census.alive]
        for joiner in new.joined:
            steps += [
                Check(layout.ticket(joiner)),
                Create(layout.fence(joiner), MARK.encode(Mark(0, cursor)), acl),
            ]
        return [*steps, *self.append(new.segment, new)]

    async def drop(self, writer: Incarnation, accused: Mapping[Incarnation, Departure]) -> None:
        """Makes a view without these members, or any that have gone, unless the writer is out itself."""
        while not await self.try_to_drop(writer, accused, await self.census()):
            pass

    async def try_to_drop(
        self, writer: Incarnation, accused: Mapping[Incarnation, Departure], census: Census
    ) -> bool:
        """False if the census has proved out of date."""
        old = census.roster
        if not old or writer not in census.fenced or writer not in old.members:
            return True
        new = rules.successor(
            old, {**census.departures(), **accused, **dict.fromkeys(census.leaving, Departure.GOODBYE)}
        )
        if not new.left:
            return True
        steps = self.view_change(census, new)
        failed = (await self.session.commit(Check(self.layout.fence(writer)), *steps)).failed
        # The last steps append the entry. If the queue itself is gone, the reader ends this incarnation.
        return not failed or failed in steps[-2:]

    async def say_goodbye(self, member: Incarnation, roster: Roster) -> None:
        if await self.try_to_drop(member, {member: Departure.GOODBYE}, Census.presumed(roster)):
            return
        goodbye = self.layout.goodbye(member, self.access.goodbye_proofs(member)[0])
        await self.session.commit(Create(goodbye, b"", self.access.full, ephemeral=True))
        await self.drop(member, {})

    async def end_segment(self, writer: Incarnation, segment: int) -> None:
        """Moves the queue on to a new parent, with a new counter: a server's counter has only 32 bits."""
        layout = self.layout
        znode = await self.session.get(layout.roster)
        if znode and (roster := self.open_roster(znode.data)).segment == segment:
            await self.session.commit(
                Check(layout.fence(writer)),
                Put(layout.roster, self._seal_entry(rules.in_next_segment(roster)), znode.stat.version),
                *self.append(segment, SegmentEnd(roster.group, segment)),
                Delete(layout.head(segment)),
                *self._open(segment + 1),
            )
