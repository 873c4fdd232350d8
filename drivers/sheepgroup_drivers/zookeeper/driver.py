"""The driver contract on ZooKeeper. Each incarnation has a session, and a task, of its own."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from msgspec import Struct

from sheepgroup.codec import DecodeError
from sheepgroup.driver import (
    Departure,
    Driver,
    DriverError,
    DriverSettings,
    Event,
    Evicted,
    Incarnation,
    Report,
)
from sheepgroup_drivers.zookeeper.access import Access
from sheepgroup_drivers.zookeeper.joining import join
from sheepgroup_drivers.zookeeper.lease import Lease
from sheepgroup_drivers.zookeeper.member import Member
from sheepgroup_drivers.zookeeper.old_version import refuse_beside_old_nodes
from sheepgroup_drivers.zookeeper.options import Target, ZooKeeperOptions
from sheepgroup_drivers.zookeeper.records import Seat, Ticket
from sheepgroup_drivers.zookeeper.session import Broken, Ended, LoginRefused, Session
from sheepgroup_drivers.zookeeper.stream import Stream
from sheepgroup_drivers.zookeeper.tree import Tree
from sheepgroup_drivers.zookeeper.writer import out_of_touch

log = logging.getLogger(__name__)

SPARED_S = 600.0
"""For so long after it was wrongly taken for dead, a node joins as one whose port is not to be probed."""
LOGIN_TRIES = 3
RETRY_S = 0.2
FLAPPING_S = 30.0
LONGEST_PAUSE_S = 5.0
CLOSE_S = 0.5
NAMES_SHOWN = 8


class _Stay(Struct):
    incarnation: Incarnation
    ordered: asyncio.Future[Exception | None]
    task: asyncio.Task[None] | None = None
    member: Member | None = None

    def order(self, ending: Exception | None) -> None:
        """Tells the task to end with this error, or else with a goodbye."""
        if not self.ordered.done():
            self.ordered.set_result(ending)


class ZooKeeperDriver(Driver):
    options_type = ZooKeeperOptions

    def __init__(
        self,
        settings: DriverSettings,
        deliver: Callable[[Sequence[Event]], None],
        fail: Callable[[DriverError], None],
    ) -> None:
        super().__init__(settings, deliver, fail)
        self._target = Target.parse(settings.target)
        self._options = (
            settings.options if isinstance(settings.options, ZooKeeperOptions) else ZooKeeperOptions()
        )
        self._options.check()
        self._access = Access(settings.keys, self._target.path)
        self._client_arguments: dict[str, Any] = {}
        self._process = os.urandom(8)
        self._stay: _Stay | None = None
        self._winding_down: set[asyncio.Future[None]] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._lease_s = settings.timeout_s
        self._has_joined = False
        self._refused_logins = 0
        self._spared_until = 0.0
        self._broken_group = b""
        self._last_view = (b"", 0)
        self._trouble = ""
        self._logged_troubles: set[str] = set()
        self._retry_at = self._pause_s = 0.0
        self._dropped_at = -math.inf

    async def open(self) -> None:
        self._client_arguments = await asyncio.to_thread(self._options.client_arguments)
        if not (self._options.tls or self._target.on_this_machine):
            log.warning(
                "ZooKeeper at %s is used without TLS. Messages are sealed, but whoever taps the network "
                "learns the login, and can disturb the group: see [zookeeper.tls].",
                self._target.servers,
            )

    async def close(self) -> None:
        self._stay = None
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)
        if self._winding_down:
            await asyncio.wait(self._winding_down, timeout=CLOSE_S)

    def join(self, incarnation: Incarnation) -> None:
        loop = asyncio.get_running_loop()
        self._stay = stay = _Stay(incarnation, loop.create_future())
        stay.task = loop.create_task(self._live(stay))
        self._tasks.add(stay.task)
        stay.task.add_done_callback(self._tasks.discard)

    async def leave(self) -> None:
        stay, self._stay = self._stay, None
        if not stay or not stay.task:
            return
        stay.order(None)
        try:
            await asyncio.wait([stay.task], timeout=0.9 * self.settings.timeout_s if stay.member else 0)
        finally:
            stay.task.cancel()

    def send(self, payload: bytes) -> None:
        if member := self._member():
            member.send(payload)

    async def drain(self) -> None:
        if member := self._member():
            await member.wait_until(lambda: member.stream.has_room)

    def expel(self, member: Incarnation) -> None:
        if (own := self._member()) and member != own.stream.member:
            own.lookout.accuse(member, Departure.EXPELLED)

    def lease_until(self) -> float:
        member = self._member()
        return member.lease_until if member else 0.0

    @property
    def lease_s(self) -> float:
        return self._lease_s

    def remember(self, hint: bytes) -> None:
        if member := self._member():
            member.hint.write_soon(hint)

    def recall(self) -> bytes:
        member = self._member()
        return member.hint.latest if member else b""

    def give_up(self) -> None:
        if self._stay and self._member() and self.lease_until() < time.monotonic():
            self._stay.order(Ended("An operator ended the wait for ZooKeeper."))

    def report(self) -> Report:
        member = self._member()
        notices = member.lookout.notices() if member else []
        if self._lease_s != self.settings.timeout_s:
            notices.append(self._timeout_notice())
        if member and member.stream.roster.seats[member.stream.rank].spared:
            notices.append(
                "This node was taken for dead while it ran, so its death would now take the timeout to show: "
                "check that the others can reach its address, and that none has the same."
            )
        if self.lease_until() > time.monotonic():
            return Report("", tuple(notices))
        if member and not self._trouble and (doubt := _doubt(member.stream)):
            return Report(doubt, tuple(notices))
        awaited = "Waiting for an answer from" if member else "Joining the group through"
        return Report(self._trouble or f"{awaited} ZooKeeper at {self._target.servers}.", tuple(notices))

    def _member(self) -> Member | None:
        member = self._stay.member if self._stay else None
        return member if member and member.in_view else None

    async def _live(self, stay: _Stay) -> None:
        await asyncio.sleep(self._retry_at - time.monotonic())
        session = None
        try:
            session = Session(
                self._target, self._access, self.settings.timeout_s, self._client_arguments, self._on_trouble
            )
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(session.watch_for_end())
                tasks.create_task(self._obey(stay))
                lease = Lease(await session.granted_timeout_s(), time.monotonic())
                tasks.create_task(_give_up_when_out_of_touch(lease))
                await self._take_part(stay, Tree(session, self._access), lease)
        except Exception as error:
            self._end(stay, _first_cause(error))
        finally:
            if session:
                closed = session.close()
                self._winding_down.add(closed)
                closed.add_done_callback(self._winding_down.discard)

    async def _obey(self, stay: _Stay) -> NoReturn:
        error = await asyncio.shield(stay.ordered)
        if not error and stay.member:
            await stay.member.say_goodbye()
        raise error or Ended("This node has left.")

    async def _take_part(self, stay: _Stay, tree: Tree, lease: Lease) -> None:
        settings = self.settings
        if lease.length_s != self._lease_s:
            self._lease_s = lease.length_s
            log.warning("%s", self._timeout_notice())
        spared = time.monotonic() < self._spared_until
        seat = Seat(
            stay.incarnation,
            settings.name,
            settings.host,
            settings.port,
            self._process,
            lease.length_s,
            spared,
            self._access.key_ids[0],
        )
        await refuse_beside_old_nodes(tree, settings.name)
        ticket = Ticket(seat, not self._has_joined, self._broken_group, self._last_view)
        roster, position = await join(tree, ticket)
        self._has_joined, self._refused_logins, self._broken_group = True, 0, b""

        def deliver(events: Sequence[Event]) -> None:
            if self._stay is stay:
                self.deliver(events)

        stream = Stream(stay.incarnation, roster, position)
        stay.member = Member(tree, stream, lease, await tree.hint(), deliver)
        try:
            await stay.member.run()
        finally:
            self._last_view = stream.roster.group, stream.roster.number

    def _timeout_notice(self) -> str:
        return (
            f"ZooKeeper has changed the timeout from {self.settings.timeout_s:g} s to {self._lease_s:g} s, "
            "which is now in use: see minSessionTimeout and maxSessionTimeout in its zoo.cfg."
        )

    def _on_trouble(self, trouble: str, settings_are_wrong: bool) -> None:
        if settings_are_wrong and not self._has_joined and self._stay:
            self._stay.order(DriverError(trouble))
        elif trouble and trouble not in self._logged_troubles:
            self._logged_troubles.add(trouble)
            log.warning("%s Waiting for it.", trouble)
        elif self._trouble and not trouble:
            self._logged_troubles.clear()
            log.info("Connected to ZooKeeper at %s.", self._target.servers)
        self._trouble = trouble

    def _slow_down(self, now: float) -> None:
        """A node that is dropped again and again waits longer each time, as each return costs an epoch."""
        again = now < self._dropped_at + FLAPPING_S
        self._pause_s = min(max(2 * self._pause_s, RETRY_S), LONGEST_PAUSE_S) if again else 0.0
        self._dropped_at, self._retry_at = now, now + self._pause_s

    def _end(self, stay: _Stay, cause: BaseException) -> None:
        if self._stay is not stay:
            return
        self._stay = None
        now = time.monotonic()
        if not stay.member:
            self._retry_at = now + RETRY_S
        elif isinstance(cause, Broken):
            self._broken_group = stay.member.stream.roster.group
        elif stay.member.stream.departure is Departure.GONE:
            self._spared_until = now + SPARED_S
        if stay.member and stay.member.stream.departure:
            self._slow_down(now)
        self._refused_logins += isinstance(cause, LoginRefused)
        if isinstance(cause, Ended) and self._refused_logins < LOGIN_TRIES:
            self.deliver([Evicted(str(cause))])
        elif isinstance(cause, DriverError):
            self.fail(cause)
        elif isinstance(cause, Ended):
            self.fail(DriverError(str(cause)))
        elif isinstance(cause, DecodeError):
            path = self._target.path
            self.fail(
                DriverError(
                    f"{path} in ZooKeeper holds data that this version cannot read: choose another path."
                )
            )
        else:
            log.error("The ZooKeeper driver has failed.", exc_info=cause)
            self.fail(DriverError(f"The ZooKeeper driver has failed: {cause!r}."))


def _doubt(stream: Stream) -> str:
    unheard = stream.roll_call.unheard - {stream.member}
    names = [seat.name for seat in stream.roster.seats if seat.incarnation in unheard]
    if not names:
        return ""
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return (
        f"Waiting to hear from {', '.join(names[:NAMES_SHOWN])}{more}: this node was cut off from ZooKeeper "
        "for longer than the timeout, and the others may have gone on without it."
    )


async def _give_up_when_out_of_touch(lease: Lease) -> NoReturn:
    # kazoo has no such timer, and a server that has lost its data refuses an old client for ever.
    while (remaining_s := lease.give_up_at - time.monotonic()) > 0:
        await asyncio.sleep(remaining_s)
    raise out_of_touch(lease)


def _first_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
