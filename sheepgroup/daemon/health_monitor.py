"""The cluster's health as this daemon knows it: for calls, the metrics, the log and systemd."""

import asyncio
import logging

from sheepgroup.daemon import systemd
from sheepgroup.daemon.known_nodes import KnownNodes
from sheepgroup.daemon.runner import Runner
from sheepgroup.group.health import SETTLING, Assessment, Facts, Health, Trouble, assess
from sheepgroup.group.reporter import NEWS_GAP_S
from sheepgroup.group.status import Status, StatusReport

logger = logging.getLogger(__name__)

LOOK_EVERY_S = 0.5
SETTLE_S = 2.0
"""How long storage nodes may take to report on a new term, apart from the gaps between their reports."""
_ROUTINE = frozenset({"recovering", "draining"})
_CHANGED = Trouble.of("changing", None, "The members have just changed; ask again.")


class HealthMonitor:
    def __init__(self, runner: Runner) -> None:
        self.known_nodes = KnownNodes(runner.log)
        self._runner = runner
        self._cached: tuple[object, Assessment] | None = None
        self._next_polls: dict[bool, asyncio.Task[list[Trouble]]] = {}
        self._polling = asyncio.Lock()
        self._logged: dict[tuple[str, str], Trouble] = {}
        self._unsettled_looks = 0
        self._status_line = ""

    def facts(self) -> Facts:
        status, participant = self._runner.status(), self._runner.node.participant
        if status is Status.RUNNING and participant and participant.state and participant.state.active:
            record, reports = participant.state.active.record, participant.reports.reports
            return Facts(record=record, reports=reports, former=self.known_nodes.former())
        reason = self._runner.status_report().reason
        return Facts(record=None, changing=status is Status.CHANGING, reason=reason, reports={}, former=None)

    def assess(self) -> Assessment:
        facts, participant = self.facts(), self._runner.node.participant
        if not (facts.record and participant) or facts.former is None:
            return assess(facts)
        key = participant.me, facts.record.term, participant.reports.version
        if not self._cached or self._cached[0] != key:
            self._cached = key, assess(facts)
        return self._cached[1]

    async def settled(self, patience_s: float = SETTLE_S) -> Assessment:
        """Waits a little if the members have just changed, and their reports are not in yet."""
        runner = self._runner
        await self.known_nodes.all()
        runner.step()

        def has_settled() -> bool:
            status, participant = runner.status(), runner.node.participant
            if status is not Status.RUNNING or not participant:
                return status is not Status.CHANGING
            return participant.reports.complete and not self.assess().settling

        last = runner.log.entry(runner.log.served_term).record.members if runner.log.served_term else ()
        await runner.until(has_settled, patience_s + NEWS_GAP_S * len(last))
        return self.assess()

    async def confirm(self, *, fresh: bool = False) -> list[Trouble]:
        """Has every member report anew, and gives the reasons if that failed.

        A member that has just lost power is still in the record, and its last report is still good.
        So is that of a storage node that has just hung; with `fresh`, each member waits to hear from its own.
        """
        if fresh not in self._next_polls:
            self._next_polls[fresh] = asyncio.create_task(self._poll(fresh))
        return await asyncio.shield(self._next_polls[fresh])

    async def _poll(self, fresh: bool) -> list[Trouble]:
        runner = self._runner
        async with self._polling:
            del self._next_polls[fresh]  # Whoever calls from now on needs a poll that begins later.
            participant = runner.node.participant
            if not participant or runner.status() is not Status.RUNNING:
                return [_CHANGED]
            first_term, unanswered = participant.reports.first_term, participant.poll(fresh=fresh)
            runner.step()

            def is_void() -> bool:
                return (
                    runner.node.participant is not participant or participant.reports.first_term != first_term
                )

            await runner.until(lambda: not unanswered or is_void(), runner.node.context.patience_s)
            if is_void():
                return [_CHANGED]
            return [
                Trouble.of("no-report", member, f"{member.name} does not answer. See whether it is up.")
                for member in unanswered.values()
            ]

    async def watch(self) -> None:
        """Keeps systemd's status line, and logs when each trouble begins and ends."""
        self._runner.status_listeners.append(self._show_unless_running)
        self._show_unless_running(self._runner.status_report())
        while True:
            await self.known_nodes.all()
            # Not at once: working out health takes time, which a failover must not wait for.
            if self._runner.status() is Status.RUNNING:
                assessment, report = self.assess(), self._runner.status_report()
                why = report.reason if assessment.health is Health.OK else assessment.troubles[0].text
                self._show(report.status, assessment.health, why)
                self._log_changes(assessment)
            await asyncio.sleep(LOOK_EVERY_S)

    def _show_unless_running(self, report: StatusReport) -> None:
        if report.status is not Status.RUNNING:
            self._show(report.status, Health.UNAVAILABLE, report.reason)

    def _show(self, status: Status, health: Health, why: str) -> None:
        if (line := f"{status}: Health is {health}. {why}") != self._status_line:
            self._status_line = line
            systemd.notify(STATUS=line)

    def _log_changes(self, assessment: Assessment) -> None:
        self._unsettled_looks = self._unsettled_looks + 1 if assessment.settling else 0
        if 0 < self._unsettled_looks * LOOK_EVERY_S <= SETTLE_S:
            return
        now = {(each.code, each.node.id if each.node else ""): each for each in assessment.troubles}
        for key, trouble in list(self._logged.items()):
            # While reports are missing, so are the troubles that they would show.
            if key not in now and (trouble.code in SETTLING or not assessment.settling):
                where = f" of {trouble.node.name}" if trouble.node else ""
                logger.info("The trouble %s%s has ended.", trouble.code, where)
                del self._logged[key]
        for key, trouble in now.items():
            if key not in self._logged:
                self._logged[key] = trouble
                level = logging.INFO if trouble.code in _ROUTINE else logging.WARNING
                logger.log(level, "Trouble %s: %s", trouble.code, trouble.text)
