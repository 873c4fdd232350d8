"""Admin.RetireNode: whether a node is emptied, removed or left as it is, and following that to its end."""

from collections.abc import Awaitable, Callable

from sheepgroup.daemon import requests
from sheepgroup.daemon.health_monitor import SETTLE_S, HealthMonitor
from sheepgroup.daemon.known_nodes import KnownNode
from sheepgroup.daemon.runner import Runner
from sheepgroup.daemon.translate import epoch_message, node_message
from sheepgroup.errors import Unavailable, WrongState
from sheepgroup.group import health
from sheepgroup.group.messages import Drain, Remove
from sheepgroup.group.records import EMPTIED, Change, Record, names_of
from sheepgroup.group.state import GroupState
from sheepgroup.group.status import Status
from sheepgroup.rpc import admin_pb2 as pb

PEERING_S = 30.0
"""How long to wait for the reports that a loss is counted from."""
PROGRESS_EVERY_S = 0.5


class Retirement:
    """One call."""

    def __init__(
        self,
        runner: Runner,
        monitor: HealthMonitor,
        known: KnownNode,
        ordered_by: str,
        write: Callable[[pb.Retirement], Awaitable[None]],
    ) -> None:
        self._runner, self._monitor, self._write = runner, monitor, write
        self._node, self._stored_data, self._ordered_by = known.member, known.stored_data, ordered_by
        self._first_term = runner.log.served_term + 1
        self._reason = self._nothing_is_lost()
        self._lost_shards: int | None = 0
        self._last_state: GroupState | None = None

    def _nothing_is_lost(self) -> str:
        return f"Nothing is lost with {self._node.name}: no data depends on it alone."

    async def run(self, *, force: bool, dry_run: bool) -> None:
        node = self._node
        facts, record = await self._facts()
        member, state = record.member(node.id), await requests.membership(self._runner)
        self._last_state = state
        if dry_run:
            await self._count_loss()
            return await self._tell(pb.Retirement.STAGE_UNCHANGED)
        if node.id in state.removals:
            return await self._await_ongoing_removal()
        if record.members == (member,):
            raise WrongState(
                f"{node.name} is the only member, so nobody would be left to record its removal."
            )
        if member and member.stores_data:
            return await self._retire_storage_member(facts, record, state, force=force)
        harmless = await self._count_loss()
        if member and harmless and self._stored_data and not force:
            harmless = not await self._monitor.confirm(fresh=True) and await self._count_loss()
        if force or (member and harmless):
            return await self._remove()
        return await self._tell(pb.Retirement.STAGE_UNCHANGED)

    async def _retire_storage_member(
        self, facts: health.Facts, record: Record, state: GroupState, *, force: bool
    ) -> None:
        node, marked = self._node, self._node.id in state.draining
        if (unreported := health.unreported(record.members)) and (force or not marked):
            self._reason, self._lost_shards = f"{node.name} cannot be emptied. {unreported}", None
            return await (self._remove() if force else self._tell(pb.Retirement.STAGE_UNCHANGED))
        refusal = health.drain_refusal(record.members, record.copies, node.id)
        # Data that waits for a member is data that it has lost, and only giving it up ends that wait.
        if any(r.is_unserved and node.id in r.waits_for for r in facts.reports.values()):
            if not force:
                raise WrongState(
                    f"{node.name} cannot be emptied while data is unavailable. Some waits for {node.name} "
                    "itself, which has lost it. Give the node its data back, or give that up with --force."
                )
            if not refusal:
                if any(not report.shards or report.shards.truncated for report in facts.reports.values()):
                    raise self._cannot_count()
                await self._mark()
                await self._follow(until=self._has_moved_what_it_can)
            await self._count_loss()
            return await self._remove()
        if not marked:
            if refusal:
                raise WrongState(f"{node.name} cannot be emptied. {refusal}")
            if any(report.is_unserved for report in facts.reports.values()):
                why = self._monitor.assess().troubles[0].text
                raise WrongState(f"{node.name} cannot be emptied while data is unavailable. {why}")
            await self._mark()
        await self._follow(until=lambda: False)
        return await self._await_ongoing_removal()

    async def _facts(self, patience_s: float = SETTLE_S) -> tuple[health.Facts, Record]:
        await requests.settle(self._runner)
        await self._monitor.settled(patience_s)
        if not (facts := self._monitor.facts()).record:
            raise WrongState(f"A node can be removed only from a running cluster. {facts.reason}")
        return facts, facts.record

    async def _count_loss(self) -> bool:
        """Notes what giving the node up would lose, and says whether that is surely nothing."""
        if not self._stored_data:
            return True
        (facts, record), name = await self._facts(PEERING_S), self._node.name
        loss, shards = health.loss_without(facts, self._node.id), self._monitor.assess().shards
        self._lost_shards = loss.lost_shards if loss else None
        if not (loss and shards):
            up = any(member.stores_data for member in record.members)
            who = "The storage nodes cannot" if up else "No storage node is up to"
            self._reason = f"{who} say what is lost with {name}."
            return False
        awaited = {node for report in facts.reports.values() for node in report.waits_for}
        away = [
            node
            for node in facts.former or ()
            if node.id != self._node.id and (loss.at_risk_shards or node.id in awaited)
        ]
        if loss.lost_shards:
            where = f"{loss.lost_shards} of {shards.total} shards"
            self._reason = f"Data in {where} has no other copy, and is lost with {name}."
        elif away:
            self._reason = (
                f"No shard depends on {name} alone, but some wait for {names_of(away)}. "
                f"If those do not return with their data, {name} may have the last copy."
            )
        return loss == health.Loss(0, 0, 0)

    async def _mark(self) -> None:
        runner, node = self._runner, self._node
        await requests.answered(runner, requests.submit(runner, Drain(node.id, self._ordered_by)))

    async def _follow(self, until: Callable[[], bool]) -> None:
        """Returns once the drain has become a removal, or the condition holds."""
        runner, node = self._runner, self._node
        marked = False
        while not (self._removal() or until()):
            state = self._state()
            if runner.status() not in (Status.RUNNING, Status.CHANGING):
                raise Unavailable(f"{requests.not_serving(runner)} The drain goes on while the cluster runs.")
            # A removal also takes the node off `draining`, just before this node's log shows the removal.
            # So it is a cancellation only once this node runs again.
            if state and node.id not in state.draining and runner.status() is Status.RUNNING:
                raise WrongState(self._why_unmarked(state, was_marked=marked))
            marked |= state is not None and node.id in state.draining
            term = runner.log.served_term
            # The first progress promises that the drain outlives a restart, so the log must have it.
            if any(each.id == node.id for each in runner.log.entry(term).record.draining):
                await self._tell_progress()
            await runner.until(
                lambda: runner.node.stopping or runner.log.served_term > term,  # noqa: B023
                PROGRESS_EVERY_S,
            )

    def _why_unmarked(self, state: GroupState, *, was_marked: bool) -> str:
        assert state.active
        name, members = self._node.name, state.members(state.active_members)
        if was_marked:
            return f"{name} was given a weight meanwhile, which has cancelled its removal."
        refusal = health.drain_refusal(members, state.active.record.copies, self._node.id)
        return f"{name} cannot be emptied. {refusal or 'It has just left, or too many are being emptied.'}"

    def _has_moved_what_it_can(self) -> bool:
        facts = self._monitor.facts()
        member = facts.record and facts.record.member(self._node.id)
        if not facts.record or (member and member.weight) or self._monitor.assess().settling:
            return False
        if not (loss := health.loss_without(facts, self._node.id)):
            raise self._cannot_count()
        return not loss.held_shards

    def _cannot_count(self) -> WrongState:
        """A report that says UNAVAILABLE hides whether copies are still being made; only counts show that."""
        name = self._node.name
        return WrongState(
            f"{name} was not removed: the storage nodes do not count its shards, so nobody can say when the "
            f"data that it still has is copied. Run `sheepgroup node set {name} --weight 0`, let them copy "
            "what they can, stop the node, and then remove it with --force."
        )

    async def _tell_progress(self) -> None:
        facts, node = self._monitor.facts(), self._node
        loss = health.loss_without(facts, node.id)
        await self._write(
            pb.Retirement(
                stage=pb.Retirement.STAGE_DRAINING,
                node=node_message(node),
                reason=health.drain_wait(facts.record, facts.reports, node.id)
                if facts.record
                else facts.reason,
                held_shards=loss.held_shards if loss else None,
            )
        )

    async def _remove(self) -> None:
        if self._removal():
            return await self._await_ongoing_removal()
        order = Remove(self._node.id, self._node.name, self._ordered_by)
        await requests.answered(self._runner, requests.submit(self._runner, order))
        return await self._await_removal()

    async def _await_ongoing_removal(self) -> None:
        """For a removal that this call did not order. Only the end of a drain is known to lose nothing."""
        name, removal = self._node.name, self._removal()
        if not self._stored_data or (removal and removal.detail.startswith(EMPTIED)):
            self._reason, self._lost_shards = self._nothing_is_lost(), 0
        else:
            self._reason = f"{name} was given up by another order, so data may have been lost with it."
            self._lost_shards = None
        await self._await_removal()

    async def _await_removal(self) -> None:
        runner, log = self._runner, self._runner.log
        if log.entry(log.served_term).record.member(self._node.id):
            await self._tell(pb.Retirement.STAGE_STOPPING, log.served_term)
        if self._node.id != runner.node.context.member.id:
            entry = await requests.epoch_where(runner, self._first_term, lambda r: r.removes(self._node.id))
            await self._tell(pb.Retirement.STAGE_REMOVED, entry.record.term)

    def _state(self) -> GroupState | None:
        """Kept, since a node that is removed leaves the group, and must still find its removal there."""
        if (participant := self._runner.node.participant) and participant.state:
            self._last_state = participant.state
        return self._last_state

    def _removal(self) -> Change | None:
        """The node's removal, if one has been ordered: pending, or recorded since this call began."""
        log, node, state = self._runner.log, self._node.id, self._state()
        recent = log.entries(self._first_term, log.served_term)
        recorded = (
            c for entry in recent for c in entry.record.changes if (c.id, c.kind) == (node, "removed")
        )
        return (state.removals.get(node) if state else None) or next(recorded, None)

    async def _tell(self, stage: pb.Retirement.Stage.ValueType, term: int = 0) -> None:
        await self._write(
            pb.Retirement(
                stage=stage,
                node=node_message(self._node),
                reason=self._reason,
                lost_shards=self._lost_shards,
                epoch=epoch_message(self._runner.log.entry(term)) if term else None,
            )
        )
