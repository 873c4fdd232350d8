"""The Admin service."""

from collections.abc import Iterable
from dataclasses import asdict

from sheepgroup import __version__
from sheepgroup.daemon import forced_start, requests
from sheepgroup.daemon.attachment import StorageAttachment
from sheepgroup.daemon.group_service import served_batches
from sheepgroup.daemon.health_monitor import HealthMonitor
from sheepgroup.daemon.retirement import Retirement
from sheepgroup.daemon.runner import Runner
from sheepgroup.daemon.translate import epoch_message, health_message, node_message, status_value
from sheepgroup.errors import InvalidInput, LimitReached, TimedOut, WrongState
from sheepgroup.group import messages
from sheepgroup.group.health import Assessment, stop_refusal
from sheepgroup.group.lock_messages import Break
from sheepgroup.group.locks import MAX_FORCED_STARTS, Claim, LockTable
from sheepgroup.group.records import Entry, Member, Start
from sheepgroup.group.state import emptied
from sheepgroup.group.status import Status, StatusReport
from sheepgroup.limits import MAX_COPIES, check_name
from sheepgroup.rpc import admin_pb2 as pb
from sheepgroup.rpc.admin_pb2_grpc import AdminServicer
from sheepgroup.rpc.credentials import Credentials, Role
from sheepgroup.rpc.group_pb2 import Epoch, Forecast, ReadEpochsRequest, StorageReport
from sheepgroup.rpc.server import Context, requires

_CLAIMS_PER_PART = 500


class AdminService(AdminServicer):
    def __init__(
        self,
        runner: Runner,
        attachment: StorageAttachment,
        monitor: HealthMonitor,
        credentials: Credentials,
        driver_spec: str,
    ) -> None:
        self._runner = runner
        self._attachment = attachment
        self._driver_spec = driver_spec
        self._monitor = monitor
        self._credentials = credentials
        self._known_nodes = monitor.known_nodes

    @requires(Role.READER)
    async def Info(self, request: pb.InfoRequest, context: Context) -> pb.ClusterInfo:
        runner = self._runner
        runner.step()
        report, storage = runner.status_report(), self._attachment.report
        return pb.ClusterInfo(
            status=status_value(report.status),
            reason=report.reason,
            next_steps=report.next_steps,
            last=epoch_message(report.last) if report.last else None,
            present=map(node_message, report.present),
            missing=[pb.Absentee(node=node_message(member), why=why) for member, why in report.missing],
            strangers=map(node_message, report.strangers),
            notices=runner.driver.report().notices,
            since_ms=runner.status_since_ms,
            node=node_message(_as_next_recorded(runner.node.context.member, report.last)),
            version=__version__,
            driver=self._driver_spec,
            storage=storage
            and StorageReport(
                store_address=storage.store_address,
                used_bytes=storage.used_bytes,
                free_bytes=storage.free_bytes,
                failure=storage.failure,
            ),
            health=self._health_message(self._monitor.assess()),
        )

    @requires(Role.READER)
    async def CheckHealth(self, request: pb.CheckHealthRequest, context: Context) -> pb.ClusterHealth:
        assessment = await self._monitor.settled()
        if request.confirm and assessment.recovered:
            doubts = await self._monitor.confirm()
            assessment = self._monitor.assess()
            if doubts:
                assessment = Assessment.of([*assessment.troubles, *doubts], assessment.shards)
        return self._health_message(assessment)

    @requires(Role.READER)
    async def CanStop(self, request: pb.CanStopRequest, context: Context) -> pb.CanStopReply:
        wanted, monitor = check_name("node name", request.node), self._monitor
        await monitor.settled()
        if not (facts := monitor.facts()).record:
            return pb.CanStopReply(reason=facts.reason)
        member = requests.find_member(facts.record.members, wanted)
        if not (refusal := stop_refusal(facts, member.id)):
            doubts = await monitor.confirm(fresh=True)
            refusal = doubts[0].text if doubts else stop_refusal(monitor.facts(), member.id)
        reason = refusal or f"All data stays available without {member.name}."
        return pb.CanStopReply(can_stop=not refusal, reason=reason, node=node_message(member))

    @requires(Role.ADMIN)
    async def Format(self, request: pb.FormatRequest, context: Context) -> Epoch:
        if request.copies > MAX_COPIES:
            raise InvalidInput(f"A cluster keeps 1 to {MAX_COPIES} copies, not {request.copies}.")
        report = await self._settled()
        if report.status is not Status.UNFORMATTED:
            known = "The cluster is formatted already" if report.last else f"The node is {report.status}"
            raise WrongState(f"{known}, so nothing was changed. {report.reason}")
        return epoch_message(await self._order(_who(request.ordered_by), request.copies, None))

    @requires(Role.ADMIN)
    async def Shutdown(self, request: pb.ShutdownRequest, context: Context) -> pb.ShutdownReply:
        report = await self._settled()
        if not report.present:
            raise requests.not_serving(self._runner)
        await requests.answered(self._runner, requests.submit(self._runner, messages.Shutdown()))
        return pb.ShutdownReply(stopped=map(node_message, report.present + report.strangers))

    @requires(Role.ADMIN)
    async def Recover(self, request: pb.RecoverRequest, context: Context) -> pb.Recovery:
        ordered_by, report = _who(request.ordered_by), await self._settled()
        if report.status is Status.ISOLATED and report.last:
            kept = [_as_next_recorded(self._runner.node.context.member, report.last)]
            recovery = await self._plan(report.last, kept)
            if not request.force:
                recovery.forecast.CopyFrom(await self._forecast(report.last, kept))
                return recovery
            forced_start.refuse_if_running(recovery)  # First, since giving up a stall cannot be undone.
            report = await self._end_stall()
        proposer = self._runner.node.proposer
        history = proposer and proposer.summary and proposer.summary.history
        if report.status is not Status.WAITING or not history:
            raise WrongState(
                f"The node is {report.status}, with no history to force a start from. {report.reason}"
            )
        kept = [_as_next_recorded(member, history.last) for member in report.present]
        recovery = await self._plan(history.last, kept, history.later.members if history.later else ())
        recovery.later_epoch = history.later.epoch if history.later else 0
        if not request.force:
            recovery.forecast.CopyFrom(await self._forecast(history.last, kept))
            return recovery
        forced_start.refuse_if_running(recovery)
        if history.last.record.forced_starts >= MAX_FORCED_STARTS:
            raise LimitReached(f"This history has had {MAX_FORCED_STARTS} forced starts, which is the limit.")
        recovery.started.CopyFrom(epoch_message(await self._order(ordered_by, 0, history.last)))
        return recovery

    @requires(Role.READER)
    async def ListAbsent(self, request: pb.ListAbsentRequest, context: Context) -> pb.AbsentNodes:
        absent = [node for node in await self._known_nodes.all() if node.departure and not node.removed]
        return pb.AbsentNodes(
            nodes=[pb.Absentee(node=node_message(node.member), why=node.departure) for node in absent]
        )

    @requires(Role.ADMIN)
    async def RemoveNode(self, request: pb.RemoveNodeRequest, context: Context) -> Epoch:
        runner, ordered_by = self._runner, _who(request.ordered_by)
        await requests.membership(runner)
        known = await self._known_nodes.find(check_name("node name", request.id))
        member = known.member
        if known.stored_data and not request.force:
            raise WrongState(f"{member.name} may hold data that is nowhere else; giving it up needs force.")
        if member.id == runner.node.context.member.id:
            raise WrongState(f"{member.name} cannot remove itself; ask another member with --node.")
        first_term = runner.log.served_term + 1
        await requests.answered(
            runner, requests.submit(runner, messages.Remove(member.id, member.name, ordered_by))
        )
        return epoch_message(await requests.epoch_where(runner, first_term, lambda r: r.removes(member.id)))

    @requires(Role.ADMIN)
    async def RetireNode(self, request: pb.RetireNodeRequest, context: Context) -> None:
        name, ordered_by = check_name("node name", request.node), _who(request.ordered_by)
        if (report := await self._settled()).status is not Status.RUNNING:
            raise WrongState(f"A node can be removed only from a running cluster. {report.reason}")
        known = await self._known_nodes.find(name)
        retirement = Retirement(self._runner, self._monitor, known, ordered_by, context.write)
        await retirement.run(force=request.force, dry_run=request.dry_run)

    @requires(Role.READER)
    async def ListLocks(self, request: pb.ListLocksRequest, context: Context) -> None:
        table = (await requests.membership(self._runner)).locks
        part, claims = pb.LockList(), 0
        for name in sorted(table.locks):
            if lock := table.locks.get(name):
                holders = [self._claim(claim, table) for claim in lock.holders.values()]
                waiters = [self._claim(claim, table) for claim in lock.waiters.values()]
                part.locks.add(name=name, holders=holders, waiters=waiters)
                claims += len(holders) + len(waiters)
            if claims >= _CLAIMS_PER_PART:
                await context.write(part)
                part, claims = pb.LockList(), 0
        await context.write(part)

    @requires(Role.ADMIN)
    async def BreakLock(self, request: pb.BreakLockRequest, context: Context) -> pb.BreakLockReply:
        runner, name = self._runner, check_name("lock name", request.name)
        table = (await requests.membership(runner)).locks
        lock = table.locks.get(name)
        if not lock or not lock.holders:
            raise WrongState(f"Nobody holds the lock {name!r}.")
        broken = {claim.id: self._claim(claim, table) for claim in lock.holders.values()}
        order = Break(name, _who(request.ordered_by), max(claim.token for claim in broken.values()))
        await requests.answered(runner, requests.submit(runner, order))
        if not await runner.until(
            lambda: broken.keys().isdisjoint(lock.holders), requests.request_timeout_s(runner)
        ):
            raise TimedOut(
                f"The holders of {name!r} were told to stop, but have not gone yet; see `lock list`."
            )
        return pb.BreakLockReply(broken=broken.values())

    @requires(Role.READER)
    async def ListLinks(self, request: pb.ListLinksRequest, context: Context) -> pb.Links:
        return pb.Links(links=[pb.Links.Link(**asdict(link)) for link in self._runner.driver.report().links])

    @requires(Role.READER)
    async def CopyLog(self, request: ReadEpochsRequest, context: Context) -> None:
        for batch in served_batches(self._runner.log, request):
            await context.write(pb.StoredRecords(records=[entry.raw for entry in batch]))

    def _health_message(self, assessment: Assessment) -> pb.ClusterHealth:
        running = self._runner.status() is Status.RUNNING
        return health_message(assessment, self._runner.log.served_term if running else 0)

    async def _plan(self, last: Entry, kept: list[Member], later: Iterable[Member] = ()) -> pb.Recovery:
        patience_s = self._runner.node.context.patience_s
        return await forced_start.plan(last, kept, later, self._credentials, patience_s)

    async def _forecast(self, last: Entry, kept: list[Member]) -> Forecast:
        stored_data = any(member.stores_data for member in last.record.members) or any(
            node.stored_data and not node.removed for node in await self._known_nodes.all()
        )
        return await forced_start.forecast(last, kept, self._attachment, stored_data=stored_data)

    async def _settled(self) -> StatusReport:
        await requests.settle(self._runner)
        return self._runner.status_report()

    async def _order(self, ordered_by: str, copies: int, parent: Entry | None) -> Entry:
        runner = self._runner
        first_term = parent.record.term + 1 if parent else 1
        ticket = runner.node.order(ordered_by, copies=copies, parent=parent.hash if parent else b"")
        try:
            await requests.answered(runner, runner.answer_to(ticket))
        finally:
            runner.node.cancel_order(ticket)
        entry = await requests.epoch_where(runner, first_term, lambda record: record.start is not Start.NONE)
        await requests.settle(runner)
        return entry

    async def _end_stall(self) -> StatusReport:
        runner = self._runner
        runner.driver.give_up()
        timeout_s = runner.node.context.patience_s
        if await runner.until(lambda: runner.status() in (Status.WAITING, Status.RUNNING), timeout_s):
            # Give the other stalled nodes a moment to gather, since one of them may have a longer log.
            await runner.until(lambda: runner.status() is Status.RUNNING, timeout_s / 2)
        return await self._settled()

    def _claim(self, claim: Claim, table: LockTable) -> pb.Lock.Claim:
        return pb.Lock.Claim(
            node=claim.node,
            process=claim.process,
            shared=claim.shared,
            token=claim.token,
            age_s=max(0, self._runner.node.context.time_ms() - claim.since_ms) / 1000,
            detail=table.why_blocked(claim),
        )


def _as_next_recorded(member: Member, last: Entry | None) -> Member:
    """A node that is draining gets weight 0 in every record, whatever weight it was started with."""
    draining = last and any(each.id == member.id for each in last.record.draining)
    return emptied(member) if draining else member


def _who(ordered_by: str) -> str:
    return check_name("name of who gives an order", ordered_by, may_be_empty=True)
