"""The cluster's znodes: making them, and the transactions that change the view."""

import asyncio
from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from sheepgroup.driver import Departure, DriverError, Incarnation
from sheepgroup_drivers.zookeeper import membership as rules
from sheepgroup_drivers.zookeeper.access import Access, Acl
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
    FENCE_DATA,
    FLOOR,
    JOIN_REQUEST,
    Entry,
    FenceData,
    JoinRequest,
    SegmentEnd,
    ViewRecord,
)
from sheepgroup_drivers.zookeeper.seal import Forged
from sheepgroup_drivers.zookeeper.session import (
    Check,
    Create,
    Delete,
    IncarnationEnded,
    Put,
    Session,
    Step,
    Wakeup,
)

HEAD_BYTES = 4096
STEPS_PER_TRANSACTION = 256


class Snapshot(Struct, frozen=True):
    """The membership as read from the server.

    A view change based on it fails if the view has changed since.
    """

    view: ViewRecord | None
    version: int
    fenced: set[Incarnation]
    alive: set[Incarnation]
    leaving: set[Incarnation]

    @classmethod
    def assumed(cls, view: ViewRecord) -> Snapshot:
        """The snapshot if nothing has changed since this view, which saves reading one."""
        return cls(view, view.version, set(view.members), set(view.members), set())

    def departures(self) -> dict[Incarnation, Departure]:
        return rules.departures(self.view, self.alive & self.fenced, self.leaving) if self.view else {}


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
        """Creates missing znodes, and removes from their ACLs the keys that this node lacks, as retired."""
        session, layout = self.session, self.layout
        if not await session.stat(self.path):
            await self._create_with_parents(self.path, self.access.creator)
        found = set(await self.paths_under(self.path))
        if found and not found & {layout.root, *Layout(self.path).folders}:
            raise DriverError(f"{self.path} in ZooKeeper holds something else's znodes: choose another path.")
        await self._check_keys()
        await self._learn_digest()
        acl = self.access.full
        await session.restrict(self.path, acl)
        if not await session.restrict(layout.root, acl):
            await session.commit(Create(layout.root, b"", acl))
        found = set(await self.paths_under(layout.root))
        missing = [Create(path, b"", acl) for path in (*layout.folders, layout.hint) if path not in found]
        await asyncio.gather(*map(session.commit, missing))
        segments = await self.numbers(layout.queue)
        shared = [layout.view, *layout.folders, *map(layout.segment, segments), *map(layout.head, segments)]
        # The znodes for nodes of 0.1.1 are read by later members too, who may have only the new key.
        old = Layout(self.path)
        shared += [*old.folders, *await self.paths_under(old.queue)]
        await asyncio.gather(*(session.restrict(path, acl) for path in (*shared, layout.hint)))

    async def _check_keys(self) -> None:
        """Refuses a node that missed a key rotation, before it removes the new key from the ACLs."""
        znode = await self.session.get(self.layout.view)
        for info in self.open_view(znode.data).infos if znode else ():
            session_node = self.layout.session_node(info.incarnation)
            if info.key_id not in self.access.key_ids and await self.session.stat(session_node):
                raise DriverError(
                    f"This node lacks the cluster key that {info.name} uses: copy the key file from there."
                )

    async def _learn_digest(self) -> None:
        """No request tells the server's `digestAlg`, but it shows in an ACL that the server has filled in."""
        session, access = self.session, self.access
        if not (algorithm := access.digest_in(await session.acl(self.path) or ())):
            await session.restrict(self.path, access.creator)
            if not (acl := await session.acl(self.path)):
                raise IncarnationEnded(f"{self.path} was deleted from ZooKeeper while this node joined.")
            algorithm = access.digest_in(acl)
        if not algorithm:
            raise DriverError(
                f"ZooKeeper at {session.target.servers} hashes logins with an unknown algorithm. "
                "Set its digestAlg to one of the SHA-2 or SHA-3 family, such as SHA-256."
            )
        access.use_digest(algorithm)

    async def paths_under(self, *folders: str) -> list[str]:
        return [f"{folder}/{name}" for folder in folders for name in await self.session.children(folder)]

    async def _create_with_parents(self, path: str, acl: Acl) -> None:
        """Works upwards, since a server may deny even `exists` on an ancestor that this node cannot read."""
        create, parent = Create(path, b"", acl), path.rpartition("/")[0]
        if (await self.session.commit(create)).failed and parent and not await self.session.stat(path):
            await self._create_with_parents(parent, self.access.shared)
            await self.session.commit(create)

    async def numbers(self, folder: str) -> list[int]:
        names = (name.removeprefix(ENTRY_PREFIX) for name in await self.session.children(folder))
        return sorted(int(name) for name in names if name.isdecimal())

    async def tail(self, segment: int) -> Position | None:
        """Where the segment's next entry will be; None if there is no such segment."""
        stat = await self.session.stat(self.layout.segment(segment))
        # The server counts both creations and deletions in cversion.
        return position_of(segment, (stat.cversion + stat.numChildren) // 2) if stat else None

    async def count_members(self) -> int:
        """How many the newest view has, dead or alive."""
        stat = await self.session.stat(self.layout.members)
        return stat.numChildren if stat else 0

    async def floor(self, watch: Wakeup | None = None) -> Position:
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

    def seal_request(self, request: JoinRequest) -> bytes:
        return self.access.sealer.seal(b"ticket " + request.info.incarnation, JOIN_REQUEST.encode(request))

    def open_request(self, joiner: Incarnation, sealed: bytes) -> JoinRequest | None:
        try:
            return JOIN_REQUEST.decode(self.access.sealer.open(b"ticket " + joiner, sealed))
        except Forged:
            return None

    def _seal_entry(self, entry: Entry) -> bytes:
        return self.access.sealer.seal(b"entry", ENTRY.encode(entry))

    def open_entry(self, sealed: bytes) -> Entry:
        return ENTRY.decode(self.access.sealer.open(b"entry", sealed))

    def open_view(self, sealed: bytes) -> ViewRecord:
        if not isinstance(entry := self.open_entry(sealed), ViewRecord):
            raise Forged("It is not a view.")
        return entry

    async def snapshot(self) -> Snapshot:
        # Read the view first: a member that is in it but not in the later listings has then really gone.
        znode = await self.session.get(self.layout.view)
        fences, sessions = await asyncio.gather(
            self.session.children(self.layout.members), self.session.children(self.layout.alive)
        )
        return Snapshot(
            self.open_view(znode.data) if znode else None,
            znode.stat.version if znode else 0,
            _incarnations(fences),
            _incarnations(sessions),
            self._leavers(sessions),
        )

    def _leavers(self, names: list[str]) -> set[Incarnation]:
        """The members with a valid goodbye. A goodbye frees locks at once, so its MAC is checked."""
        goodbyes = (name.partition(GOODBYE_INFIX) for name in names if GOODBYE_INFIX in name)
        return {
            member
            for digits, _, mac in goodbyes
            for member in _incarnations([digits])
            if mac in self.access.goodbye_macs(member)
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

    def view_change(self, snapshot: Snapshot, new: ViewRecord, cursor: Position = 0) -> list[Step]:
        """One transaction for the view, its entry and the fences, so a dropped member can append no more.

        The view's entry will be at `cursor` or after it, which is where its joiners look.
        """
        new = replace(new, version=snapshot.version + 1 if snapshot.view else 0)
        layout, acl, data = self.layout, self.access.full, self._seal_entry(new)
        members = set(new.members)
        dropped = {*snapshot.fenced, *(snapshot.view.members if snapshot.view else ())} - members
        steps: list[Step] = [
            Put(layout.view, data, snapshot.version) if snapshot.view else Create(layout.view, data, acl)
        ]
        if not snapshot.view or snapshot.view.group != new.group:
            steps += [*self._open(new.segment), Put(layout.queue, FLOOR.encode(cursor))]
        steps += [Delete(layout.fence(member)) for member in dropped & snapshot.fenced]
        # Without its session znode, an incarnation can never be admitted again.
        steps += [Delete(layout.session_node(member)) for member in dropped & snapshot.alive]
        for joiner in new.joined:
            steps += [
                Check(layout.session_node(joiner)),
                Create(layout.fence(joiner), FENCE_DATA.encode(FenceData(0, cursor)), acl),
            ]
        return [*steps, *self.append(new.segment, new)]

    async def drop(self, writer: Incarnation, suspects: Mapping[Incarnation, Departure]) -> None:
        """Makes a view without these members, or any that have gone, unless the writer is out itself."""
        while not await self.try_to_drop(writer, suspects, await self.snapshot()):
            pass

    async def try_to_drop(
        self, writer: Incarnation, suspects: Mapping[Incarnation, Departure], snapshot: Snapshot
    ) -> bool:
        """Returns False if the snapshot was out of date, so that the caller must try again."""
        old = snapshot.view
        if not old or writer not in snapshot.fenced or writer not in old.members:
            return True
        new = rules.next_view(
            old, {**snapshot.departures(), **suspects, **dict.fromkeys(snapshot.leaving, Departure.GOODBYE)}
        )
        if not new.left:
            return True
        steps = self.view_change(snapshot, new)
        failed = (await self.session.commit(Check(self.layout.fence(writer)), *steps)).failed
        # The last steps append the entry. If the queue itself is gone, the reader ends this incarnation.
        return not failed or failed in steps[-2:]

    async def say_goodbye(self, member: Incarnation, view: ViewRecord) -> None:
        if await self.try_to_drop(member, {member: Departure.GOODBYE}, Snapshot.assumed(view)):
            return
        goodbye = self.layout.goodbye(member, self.access.goodbye_macs(member)[0])
        await self.session.commit(Create(goodbye, b"", self.access.full, ephemeral=True))
        await self.drop(member, {})

    async def end_segment(self, writer: Incarnation, segment: int) -> None:
        """Moves the queue on to a new parent, with a new counter: a server's counter has only 32 bits."""
        layout = self.layout
        znode = await self.session.get(layout.view)
        if znode and (view := self.open_view(znode.data)).segment == segment:
            await self.session.commit(
                Check(layout.fence(writer)),
                Put(layout.view, self._seal_entry(rules.in_next_segment(view)), znode.stat.version),
                *self.append(segment, SegmentEnd(view.group, segment)),
                Delete(layout.head(segment)),
                *self._open(segment + 1),
            )
