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
from sheepgroup_drivers.timeouts import AdaptiveTimeout
from sheepgroup_drivers.zookeeper.access import Access
from sheepgroup_drivers.zookeeper.joining import join
from sheepgroup_drivers.zookeeper.lease import Lease
from sheepgroup_drivers.zookeeper.member import Member
from sheepgroup_drivers.zookeeper.old_version import refuse_beside_old_nodes
from sheepgroup_drivers.zookeeper.options import Target, ZooKeeperOptions
from sheepgroup_drivers.zookeeper.records import JoinRequest, MemberInfo
from sheepgroup_drivers.zookeeper.seal import UnknownKey
from sheepgroup_drivers.zookeeper.session import DataLost, IncarnationEnded, LoginRefused, Session
from sheepgroup_drivers.zookeeper.stream import Stream
from sheepgroup_drivers.zookeeper.tree import Tree
from sheepgroup_drivers.zookeeper.writer import no_contact

log = logging.getLogger(__name__)

PROBE_EXEMPT_S = 600.0
"""A node that was wrongly taken for dead asks the others not to probe its port for this long."""
LOGIN_TRIES = 3
RETRY_S = 0.2
FLAPPING_S = 30.0
LONGEST_PAUSE_S = 5.0
CLOSE_S = 0.5
NAMES_SHOWN = 8


class _Attempt(Struct):
    incarnation: Incarnation
    stop_request: asyncio.Future[Exception | None]
    task: asyncio.Task[None] | None = None
    member: Member | None = None

    def stop(self, ending: Exception | None) -> None:
        """Tells the task to end with this error, or else with a goodbye."""
        if not self.stop_request.done():
            self.stop_request.set_result(ending)


class ZooKeeperDriver(Driver):
    options_type = ZooKeeperOptions
    default_timeout_s = 2.0
    """A lease has four fifths of this left at any time, which must last through the ensemble's election."""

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
        self._attempt: _Attempt | None = None
        self._closing: set[asyncio.Future[None]] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._timeout = AdaptiveTimeout(settings.timeout_s, settings.adaptive)
        self._lease_s = settings.timeout_s
        self._timeout_notice = ""
        self._has_joined = False
        self._refused_logins = 0
        self._probe_exempt_until = 0.0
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
        self._attempt = None
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)
        if self._closing:
            await asyncio.wait(self._closing, timeout=CLOSE_S)

    def join(self, incarnation: Incarnation) -> None:
        loop = asyncio.get_running_loop()
        self._attempt = attempt = _Attempt(incarnation, loop.create_future())
        attempt.task = loop.create_task(self._run(attempt))
        self._tasks.add(attempt.task)
        attempt.task.add_done_callback(self._tasks.discard)

    async def leave(self) -> None:
        attempt, self._attempt = self._attempt, None
        if not attempt or not attempt.task:
            return
        attempt.stop(None)
        try:
            wait_s = 0.9 * self.settings.patience_s if attempt.member else 0
            await asyncio.wait([attempt.task], timeout=wait_s)
        finally:
            attempt.task.cancel()

    def send(self, payload: bytes) -> None:
        if member := self._member():
            member.send(payload)

    async def drain(self) -> None:
        if member := self._member():
            await member.wait_until(lambda: member.stream.has_room)

    def expel(self, member: Incarnation) -> None:
        if (own := self._member()) and member != own.stream.member:
            own.detector.suspect(member, Departure.EXPELLED)

    def lease_until(self) -> float:
        member = self._member()
        return member.lease_until if member else 0.0

    @property
    def lease_s(self) -> float:
        return self._lease_s

    def confirmed_at(self) -> float:
        member = self._member()
        return member.confirmed_at if member else -math.inf

    def remember(self, hint: bytes) -> None:
        if member := self._member():
            member.hint.write_soon(hint)

    def recall(self) -> bytes:
        member = self._member()
        return member.hint.latest if member else b""

    def give_up(self) -> None:
        if self._attempt and self._member() and self.lease_until() < time.monotonic():
            self._attempt.stop(IncarnationEnded("An operator ended the wait for ZooKeeper."))

    def report(self) -> Report:
        member = self._member()
        notices = member.detector.notices() if member else []
        if self._timeout_notice:
            notices.append(self._timeout_notice)
        if member and member.stream.view.infos[member.stream.rank].probe_exempt:
            notices.append(
                "This node was taken for dead while it ran, so its death would now take the timeout to show: "
                "check that the others can reach its address, and that none has the same."
            )
        if self.lease_until() > time.monotonic():
            return Report("", tuple(notices))
        if member and not self._trouble and (doubt := _barrier_trouble(member.stream)):
            return Report(doubt, tuple(notices))
        activity = "Waiting for an answer from" if member else "Joining the group through"
        return Report(self._trouble or f"{activity} ZooKeeper at {self._target.servers}.", tuple(notices))

    def _member(self) -> Member | None:
        member = self._attempt.member if self._attempt else None
        return member if member and member.in_view else None

    async def _run(self, attempt: _Attempt) -> None:
        await asyncio.sleep(self._retry_at - time.monotonic())
        session = None
        try:
            session = Session(
                self._target, self._access, self.settings.patience_s, self._client_arguments, self._on_trouble
            )
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(session.watch_for_end())
                tasks.create_task(self._stop_when_asked(attempt))
                lease = Lease(await session.granted_timeout_s(), time.monotonic())
                tasks.create_task(_give_up_without_contact(lease))
                await self._join_and_run(attempt, Tree(session, self._access), lease)
        except Exception as error:
            self._end(attempt, _first_cause(error))
        finally:
            if session:
                closed = session.close()
                self._closing.add(closed)
                closed.add_done_callback(self._closing.discard)

    async def _stop_when_asked(self, attempt: _Attempt) -> NoReturn:
        error = await asyncio.shield(attempt.stop_request)
        if not error and attempt.member:
            await attempt.member.say_goodbye()
        raise error or IncarnationEnded("This node has left.")

    async def _join_and_run(self, attempt: _Attempt, tree: Tree, lease: Lease) -> None:
        settings = self.settings
        await refuse_beside_old_nodes(tree, settings.name)
        await self._choose_timeout(tree, lease)
        probe_exempt = time.monotonic() < self._probe_exempt_until
        info = MemberInfo(
            attempt.incarnation,
            settings.name,
            settings.host,
            settings.port,
            self._process,
            lease.length_s,
            probe_exempt,
            self._access.key_ids[0],
        )
        request = JoinRequest(info, not self._has_joined, self._broken_group, self._last_view)
        view, position = await join(tree, request)
        self._has_joined, self._refused_logins, self._broken_group = True, 0, b""

        def deliver(events: Sequence[Event]) -> None:
            if self._attempt is attempt:
                self.deliver(events)

        stream = Stream(attempt.incarnation, view, position)
        attempt.member = Member(tree, stream, lease, await tree.hint(), deliver)
        try:
            await attempt.member.run()
        finally:
            self._last_view = stream.view.group, stream.view.number

    async def _choose_timeout(self, tree: Tree, lease: Lease) -> None:
        """Fixes the length of the lease, which is also how long this incarnation may be silent."""
        wanted_s = self.settings.timeout_s
        if self.settings.adaptive:
            members = max(await tree.count_members(), len(self.settings.known_peers) + 1)
            wanted_s = self._timeout.seconds(time.monotonic(), members)
            lease.length_s = min(wanted_s, lease.session_s)
        self._lease_s = lease.length_s
        notice = "" if lease.length_s == wanted_s else _timeout_notice(wanted_s, lease.length_s)
        if notice and notice != self._timeout_notice:
            log.warning("%s", notice)
        self._timeout_notice = notice

    def _on_trouble(self, trouble: str, settings_are_wrong: bool) -> None:
        if settings_are_wrong and not self._has_joined and self._attempt:
            self._attempt.stop(DriverError(trouble))
        elif trouble and trouble not in self._logged_troubles:
            self._logged_troubles.add(trouble)
            log.warning("%s Waiting for it.", trouble)
        elif self._trouble and not trouble:
            self._logged_troubles.clear()
            log.info("Connected to ZooKeeper at %s.", self._target.servers)
        self._trouble = trouble

    def _back_off(self, now: float) -> None:
        """A node that is dropped again and again waits longer each time, as each return costs an epoch."""
        again = now < self._dropped_at + FLAPPING_S
        self._pause_s = min(max(2 * self._pause_s, RETRY_S), LONGEST_PAUSE_S) if again else 0.0
        self._dropped_at, self._retry_at = now, now + self._pause_s

    def _end(self, attempt: _Attempt, cause: BaseException) -> None:
        if self._attempt is not attempt:
            return
        self._attempt = None
        now, path = time.monotonic(), self._target.path
        if not attempt.member:
            self._retry_at = now + RETRY_S
        elif isinstance(cause, DataLost):
            self._broken_group = attempt.member.stream.view.group
        elif attempt.member.stream.departure is Departure.GONE:
            self._probe_exempt_until = now + PROBE_EXEMPT_S
        if attempt.member and attempt.member.stream.departure:
            self._back_off(now)
        if attempt.member and attempt.member.was_silent(now):
            self._timeout.dropped(now, attempt.member.lease.sent_at)
        self._refused_logins += isinstance(cause, LoginRefused)
        if isinstance(cause, IncarnationEnded) and self._refused_logins < LOGIN_TRIES:
            self.deliver([Evicted(str(cause))])
        elif isinstance(cause, DriverError):
            self.fail(cause)
        elif isinstance(cause, IncarnationEnded):
            self.fail(DriverError(str(cause)))
        elif isinstance(cause, UnknownKey):
            self.fail(
                DriverError(
                    f"This node lacks the cluster key that the group at {path} in ZooKeeper uses: copy the "
                    "key file from another node."
                )
            )
        elif isinstance(cause, DecodeError):
            self.fail(
                DriverError(
                    f"{path} in ZooKeeper holds data that this version cannot read: choose another path."
                )
            )
        else:
            log.error("The ZooKeeper driver has failed.", exc_info=cause)
            self.fail(DriverError(f"The ZooKeeper driver has failed: {cause!r}."))


def _timeout_notice(wanted_s: float, granted_s: float) -> str:
    return (
        f"ZooKeeper has changed the timeout from {wanted_s:g} s to {granted_s:g} s, which is now in use: "
        "see minSessionTimeout and maxSessionTimeout in its zoo.cfg."
    )


def _barrier_trouble(stream: Stream) -> str:
    awaited = stream.barrier.awaited - {stream.member}
    names = [info.name for info in stream.view.infos if info.incarnation in awaited]
    if not names:
        return ""
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return (
        f"Waiting to hear from {', '.join(names[:NAMES_SHOWN])}{more}: this node was cut off from ZooKeeper "
        "for longer than the timeout, and the others may have gone on without it."
    )


async def _give_up_without_contact(lease: Lease) -> NoReturn:
    # kazoo never gives up by itself, and a server that has lost its data refuses an old client for ever.
    while (remaining_s := lease.give_up_at - time.monotonic()) > 0:
        await asyncio.sleep(remaining_s)
    raise no_contact(lease)


def _first_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
