"""The asyncio client of the Group and Admin services."""

import asyncio
import copy
import getpass
import os
import socket
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Self

from sheepgroup import limits
from sheepgroup.client.attachment import AsyncAttachment, Forecaster, ReportCallback, attached
from sheepgroup.client.connection import DEFAULT_TIMEOUT_S, Connection
from sheepgroup.client.lock_session import LockSession
from sheepgroup.client.locks import AsyncLock
from sheepgroup.client.nodes import Nodes
from sheepgroup.client.sender import AsyncSender
from sheepgroup.client.watch import ResumingWatch
from sheepgroup.errors import InvalidInput, TimedOut, Unavailable, WrongState
from sheepgroup.rpc import admin_pb2 as admin
from sheepgroup.rpc import group_pb2 as group
from sheepgroup.rpc.admin_pb2_grpc import AdminStub
from sheepgroup.rpc.credentials import Credentials
from sheepgroup.rpc.group_pb2_grpc import GroupStub
lazy from sheepgroup.rpc.admin_pb2_grpc import AdminAsyncStub
lazy from sheepgroup.rpc.group_pb2_grpc import GroupAsyncStub

BLOCK_LOCK = "sheepgroup.block"

_RETRY_S = 0.05
_HEALTH_EVERY_S = 0.1
_LAST_LOOK_S = 3.0
_ORDER_TIMEOUTS = 6
"""An order may have to outwait a silent member, and so gets this many of the client's timeouts."""
_REPORTS_S = 20.0
"""How long a daemon of the largest cluster may wait for the reports of a new term."""


class AsyncClient:
    """Talks to the node at `address`, or at SHEEPGROUP_NODE, and gives it `timeout` seconds to answer.

    Given several addresses, it goes on through the next when one fails, with its locks and its watches.
    `discover` adds the members of the latest epoch to them. Without `keepalive`, idle streams outwait a
    paused node, as those of its own storage node should.
    """

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        credentials: Credentials | None = None,
        *,
        timeout: float = DEFAULT_TIMEOUT_S,
        keepalive: bool = True,
        discover: bool = False,
    ) -> None:
        self._nodes = Nodes(address, credentials, timeout, keepalive=keepalive, discover=discover)
        self.credentials = self._connection.credentials
        self._order_s = timeout * _ORDER_TIMEOUTS
        self._health_s = timeout + _REPORTS_S
        self._session: LockSession | None = None

    @property
    def address(self) -> str:
        """Of the node in use."""
        return self._connection.address

    @property
    def _connection(self) -> Connection:
        return self._nodes.current

    async def close(self) -> None:
        if self._session:
            await self._session.close()
        await self._nodes.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def info(self) -> admin.ClusterInfo:
        """What the node knows now, in any status."""
        return await self._nodes.read(lambda node: node.answer(_admin(node).Info(admin.InfoRequest())))

    async def wait(self, timeout: float = 60) -> admin.ClusterInfo:
        """Returns once the node serves. It keeps trying a node that is not up yet."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not (info := await self._watch_until_running()):
                    await asyncio.sleep(_RETRY_S)
                return info
        try:
            info = await self._connection.answer(self.info(), min(self._connection.timeout, 2))
        except Unavailable as error:
            raise TimedOut(f"Gave up after {timeout:g} s. {error}") from None
        if info.status != group.STATUS_RUNNING:
            raise TimedOut(f"The cluster is not running after {timeout:g} s. {info.reason}")
        return info

    async def _watch_until_running(self) -> admin.ClusterInfo | None:
        with suppress(Unavailable):
            async with aclosing(self.watch()) as events:
                async for event in events:
                    if event.state.status == group.STATUS_RUNNING:
                        info = await self.info()
                        return info if info.status == group.STATUS_RUNNING else None
        return None

    async def health(self, *, confirm: bool = False) -> admin.ClusterHealth:
        """How the cluster's data is. With `confirm`, it is `recovered` only if all members say so anew."""
        request = admin.CheckHealthRequest(confirm=confirm)
        return await self._nodes.read(
            lambda node: node.answer(_admin(node).CheckHealth(request), self._health_s)
        )

    async def wait_recovered(
        self, timeout: float = 60, on_progress: Callable[[admin.ClusterHealth], object] | None = None
    ) -> admin.ClusterHealth:
        """Returns once every object is served and has all its copies. It outwaits a node that is down."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                patience_s = max(deadline - time.monotonic(), _LAST_LOOK_S)
                health = await self._connection.answer(self.health(confirm=True), patience_s)
            except Unavailable as error:
                why = str(error)
            else:
                if health.recovered:
                    return health
                for trouble in health.troubles:
                    if trouble.code == "storage-unreported":
                        raise WrongState(f"There is no telling when recovery ends. {trouble.text}")
                if on_progress:
                    on_progress(health)
                why = " ".join(trouble.text for trouble in health.troubles[:3])
            if time.monotonic() >= deadline:
                raise TimedOut(f"The cluster has not recovered after {timeout:g} s. {why}")
            await asyncio.sleep(_HEALTH_EVERY_S)

    async def can_stop(self, node: str) -> admin.CanStopReply:
        """Whether all data stays available if the member with this name or id stops. It reserves nothing."""
        request = admin.CanStopRequest(node=limits.check_name("node name", node))
        return await self._nodes.read(lambda node: node.answer(_admin(node).CanStop(request), self._health_s))

    async def format(self, copies: int = 0) -> group.Epoch:
        """Makes a cluster of the gathered nodes. 0 copies means 3, or one a zone if there are fewer."""
        if not 0 <= copies <= limits.MAX_COPIES:
            raise InvalidInput(f"A cluster keeps from 1 to {limits.MAX_COPIES} copies, not {copies}.")
        request = admin.FormatRequest(copies=copies, ordered_by=user_at_host())
        return await self._nodes.change(lambda node: node.answer(_admin(node).Format(request), self._order_s))

    async def shutdown(self) -> admin.ShutdownReply:
        """Stops every gathered node, with no new epoch."""
        return await self._nodes.change(
            lambda node: node.answer(_admin(node).Shutdown(admin.ShutdownRequest()), self._order_s)
        )

    async def recover(self, *, force: bool = False) -> admin.Recovery:
        """Shows what a forced start would give up, and with `force` makes it."""
        request = admin.RecoverRequest(force=force, ordered_by=user_at_host())
        return await self._nodes.change(
            lambda node: node.answer(_admin(node).Recover(request), self._order_s)
        )

    async def absent_nodes(self) -> list[admin.Absentee]:
        """The nodes that have left and have not been removed."""
        return list(
            (
                await self._nodes.read(
                    lambda node: node.answer(_admin(node).ListAbsent(admin.ListAbsentRequest()))
                )
            ).nodes
        )

    async def remove_node(self, node_id: str, *, force: bool = False) -> group.Epoch:
        """Records that a node's data is lost for good. It moves no data, so one that has any needs force."""
        request = admin.RemoveNodeRequest(
            id=limits.check_name("node id", node_id), ordered_by=user_at_host(), force=force
        )
        return await self._nodes.change(
            lambda node: node.answer(_admin(node).RemoveNode(request), self._order_s)
        )

    async def retire_node(
        self, node: str, *, force: bool = False, dry_run: bool = False
    ) -> AsyncGenerator[admin.Retirement]:
        """Empties a node and takes it out for good. The last step is STAGE_REMOVED or STAGE_UNCHANGED.

        A drain goes on if the caller leaves. `force` gives up whatever cannot be moved off the node.
        """
        request = admin.RetireNodeRequest(
            node=limits.check_name("node name", node), ordered_by=user_at_host(), force=force, dry_run=dry_run
        )
        step = admin.Retirement(stage=admin.Retirement.STAGE_DRAINING)
        steps = self._connection.replies(_admin(self._connection).RetireNode(request), timeout=self._order_s)
        async with aclosing(steps):
            async for step in steps:
                yield step
        if step.stage == admin.Retirement.STAGE_STOPPING:
            step = copy.copy(step)
            step.epoch.CopyFrom(await self._removal_seen_by_others(step.node, step.epoch))
            step.stage = admin.Retirement.STAGE_REMOVED
            yield step
        elif step.stage == admin.Retirement.STAGE_DRAINING:
            raise Unavailable(f"The node at {self.address} is stopping. Ask another member how it went on.")

    async def _removal_seen_by_others(self, node: group.Node, epoch: group.Epoch) -> group.Epoch:
        """A removal is recorded after the node has stopped, so that node cannot tell of its own."""
        for member in (member for member in epoch.members if member.id != node.id):
            with suppress(Unavailable):
                async with (
                    AsyncClient(member.address, self.credentials, timeout=self._connection.timeout) as other,
                    self._connection.within(self._order_s),
                    aclosing(other.watch(epoch.term + 1)) as events,
                ):
                    async for event in events:
                        if any((c.id, c.kind) == (node.id, "removed") for c in event.epoch.changes):
                            return event.epoch
        raise Unavailable(
            f"{node.name} has stopped, but no other member confirms its removal. "
            "Keep its directory, and ask another member to remove it."
        )

    async def set_placement(
        self, node: str = "", *, zone: str | None = None, weight: float | None = None
    ) -> group.Epoch:
        """Changes the zone or weight of the member with this name or id, by default the one called."""
        request = group.SetPlacementRequest(
            node=limits.check_name("node name", node, may_be_empty=True),
            zone=None if zone is None else limits.check_name("zone", zone, may_be_empty=True),
            weight=None if weight is None else limits.check_weight(weight),
        )
        return await self._nodes.change(
            lambda node: node.answer(_group(node).SetPlacement(request), self._order_s)
        )

    async def links(self) -> list[admin.Links.Link]:
        return list(
            (
                await self._nodes.read(
                    lambda node: node.answer(_admin(node).ListLinks(admin.ListLinksRequest()))
                )
            ).links
        )

    async def epochs(self, first_term: int = 0, last_term: int = 0) -> list[group.Epoch]:
        """Records of the epoch log, oldest first: one for each activation, restarts included."""
        return [epoch async for batch in self.epoch_batches(first_term, last_term) for epoch in batch.epochs]

    async def epoch_batches(self, first_term: int = 0, last_term: int = 0) -> AsyncGenerator[group.Epochs]:
        """As `epochs`, without holding a long log in memory."""
        request = group.ReadEpochsRequest(first_term=first_term, last_term=last_term)
        async with aclosing(
            self._nodes.read_stream(lambda node: _group(node).ReadEpochs(request))
        ) as batches:
            async for batch in batches:
                yield batch

    async def copy_log(self, first_term: int = 0, last_term: int = 0) -> AsyncGenerator[admin.StoredRecords]:
        """As `epoch_batches`, with the records as they are stored, which costs the node much less."""
        request = group.ReadEpochsRequest(first_term=first_term, last_term=last_term)
        async with aclosing(self._nodes.read_stream(lambda node: _admin(node).CopyLog(request))) as batches:
            async for batch in batches:
                yield batch

    async def watch(self, from_term: int = 0, *, notes: bool = False) -> AsyncGenerator[group.Event]:
        """States, epochs and, if asked, messages, in one order. None after the first event is missed.

        With several nodes it resumes on the next, with no gap in the epochs. It says so by an ISOLATED state,
        since messages may be missed or repeated there.
        """
        if self._nodes.discovers:
            await self._nodes.discover()
        if self._nodes.several or self._nodes.discovers:
            async with aclosing(ResumingWatch(self._nodes, from_term, notes).events()) as events:
                async for event in events:
                    yield event
            return
        call = _group(self._connection).Watch(group.WatchRequest(from_term=from_term, notes=notes))
        async with aclosing(self._connection.replies(call, may_idle=True)) as batches:
            async for batch in batches:
                for event in batch.events:
                    yield event

    async def notify(self, *payloads: bytes, fence: AsyncLock | None = None) -> None:
        """Delivers messages to the watchers on all members. Returns when they have their place in order.

        With `fence`, it delivers nothing and raises `LockLost` unless that lock is still held at that place.
        """
        notes = group.Notes(
            payloads=map(limits.check_note, payloads),
            fence=group.Fence(lock=fence.name, token=fence.token) if fence else None,
        )
        if len(payloads) > 1 and (size := notes.ByteSize()) > limits.MAX_RPC_BYTES:
            raise InvalidInput(f"One call may carry {limits.MAX_RPC_BYTES} bytes, not {size}; use a sender.")
        await self._nodes.change(lambda node: node.answer(_group(node).Notify(notes)))

    @asynccontextmanager
    async def sender(self) -> AsyncIterator[AsyncSender]:
        """For high rates. Leaving the block waits until all that was sent is delivered."""
        connection = self._connection
        sender = AsyncSender(connection, _group(connection))
        try:
            yield sender
            await sender.flush()
        except Unavailable:
            self._nodes.failed(connection)
            raise
        finally:
            sender.close()

    async def acquire(
        self, name: str, *, shared: bool = False, wait: float | None = None, process: str | None = None
    ) -> AsyncLock:
        """Takes a lock. After `wait` seconds behind others it raises `TimedOut`; None waits in line."""
        if wait is not None and not wait >= 0:
            raise InvalidInput(f"The time to wait for a lock must be 0 or more, not {wait}.")
        request = group.LockRequest.Acquire(
            name=limits.check_name("lock name", name), shared=shared, process=_describe_process(process)
        )
        started = time.monotonic()
        if self._nodes.discovers and (not self._session or self._session.ended):
            await self._nodes.discover()
        while True:
            waited = time.monotonic() - started
            if wait is not None:
                request.wait_s = max(0, wait - round(waited, 2))
            if lock := await self._lock_session().acquire(request):
                return lock
            if wait is not None and waited > wait + self._connection.timeout:
                raise TimedOut(f"The node at {self.address} gave no lease for the lock {name!r} in time.")
            await asyncio.sleep(_RETRY_S)

    def _lock_session(self) -> LockSession:
        if not self._session or self._session.ended:
            self._session = LockSession(self._nodes)
        return self._session

    @asynccontextmanager
    async def lock(
        self, name: str, *, shared: bool = False, wait: float | None = None, process: str | None = None
    ) -> AsyncIterator[AsyncLock]:
        """Holds a lock for the block, and raises `LockLost` at its end if it was not held throughout."""
        lock = await self.acquire(name, shared=shared, wait=wait, process=process)
        try:
            yield lock
            lock.check()
        finally:
            await lock.release()

    async def block(self, name: str = BLOCK_LOCK, *, wait: float | None = None) -> AsyncLock:
        """Waits for this client's turn at a cluster-wide operation, which `unblock` ends."""
        return await self.acquire(name, wait=wait)

    async def unblock(self, turn: AsyncLock, result: bytes) -> None:
        """Ends the turn with a result, which is ordered before the next turn, or else raises `LockLost`."""
        try:
            turn.check()
            await self.notify(result, fence=turn)
        finally:
            await turn.release()

    async def list_locks(self) -> list[admin.Lock]:
        parts = self._nodes.read_stream(lambda node: _admin(node).ListLocks(admin.ListLocksRequest()))
        return [lock async for part in parts for lock in part.locks]

    async def break_lock(self, name: str) -> admin.BreakLockReply:
        """Takes a lock from its holders, and returns once they have stopped or their leases have ended."""
        request = admin.BreakLockRequest(name=limits.check_name("lock name", name), ordered_by=user_at_host())
        return await self._nodes.change(
            lambda node: node.answer(_admin(node).BreakLock(request), self._order_s)
        )

    @asynccontextmanager
    async def attach(
        self,
        store_address: str = "",
        report: ReportCallback = group.StorageReport,
        *,
        reports_data: bool = False,
        forecast: Forecaster | None = None,
    ) -> AsyncIterator[AsyncAttachment]:
        """Makes the node a member for the block.

        `report` is called in a thread, again and again, and should touch the disk: if it raises or hangs,
        the node leaves. `reports_data` promises a call of `report_data` in every term. `forecast` says what
        a forced start would leave unavailable.
        """
        if self._nodes.several or self._nodes.discovers:
            raise InvalidInput("A storage node attaches to its own daemon, so its client takes one address.")
        attaching = attached(
            self._connection, _group(self._connection), store_address, report, reports_data, forecast
        )
        async with attaching as attachment:
            yield attachment


def _group(node: Connection) -> GroupAsyncStub:
    return node.stub(GroupStub)


def _admin(node: Connection) -> AdminAsyncStub:
    return node.stub(AdminStub)


def user_at_host() -> str:
    try:
        user = os.environ.get("SUDO_USER") or getpass.getuser()
    except KeyError, OSError:  # A container may run under a user that has no name.
        user = str(os.getuid())
    return limits.fit_text(f"{user}@{socket.gethostname()}")


def _describe_process(program: str | None) -> str:
    program = program or os.path.basename(sys.argv[0]) or "python"
    return limits.fit_text(f"{program[:100]}, pid {os.getpid()} on {socket.gethostname()}")
