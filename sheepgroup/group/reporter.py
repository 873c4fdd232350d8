"""When a member sends its storage node's report to the others.

Every member reads every report, so the gaps grow with their number, which keeps the cluster's rate constant.
"""

import math

from msgspec.structs import replace

from sheepgroup.group.context import Context
from sheepgroup.group.messages import Report
from sheepgroup.group.participant import Participant
from sheepgroup.group.reports import DataReport

NEWS_GAP_S = 0.02
"""For each storage member."""
TURNS = 8
"""Members report in at most so many turns. Reports that are sent together share the packets to everyone."""
COUNTS_GAP_S = 0.2
LEAST_COUNTS_GAP_S = 1.0


class Reporter:
    def __init__(self, context: Context, participant: Participant) -> None:
        self.wake_at = math.inf
        self._context = context
        self._participant = participant
        self._first_term = 0
        self._first_at = math.inf
        self._sent_at = -math.inf

    def act(self, now: float) -> None:
        participant, table, me = self._participant, self._participant.reports, self._context.member.id
        self.wake_at = math.inf
        if not participant.is_active:
            return
        latest = self._context.data_report
        report = latest if latest and me in table.reporters and table.is_current(latest) else None
        while participant.polls_to_answer:
            self._send(Report(report, participant.polls_to_answer.pop()), now)
        if me in table.reporters and table.first_term != self._first_term:
            self._first_term = table.first_term
            rank, per_turn = sorted(table.reporters).index(me), math.ceil(len(table.reporters) / TURNS)
            self._first_at = now + NEWS_GAP_S * (rank - rank % per_turn)
        state = participant.state
        assert state
        # A report must not go ahead of the messages that a change of members waits for.
        if (
            not report
            or participant.reports_in_flight
            or state.outdated
            or state.proposal
            or state.unannounced
        ):
            return
        if now >= (due := self._due(report, table.reports.get(me), len(table.reporters))):
            self._send(Report(report), now)
        else:
            self.wake_at = due

    def _due(self, report: DataReport, known: DataReport | None, reporters: int) -> float:
        if not known:
            return self._first_at
        if (report := replace(report, term=known.term)) == known:
            return math.inf
        if _without_counts(report) == _without_counts(known):
            return self._sent_at + max(LEAST_COUNTS_GAP_S, COUNTS_GAP_S * reporters)
        return self._sent_at + NEWS_GAP_S * reporters

    def _send(self, message: Report, now: float) -> None:
        self._sent_at = now
        self._participant.send(message)


def _without_counts(report: DataReport) -> object:
    """Of each count, it keeps only whether it is 0."""
    shards = report.shards
    return replace(report, missing_copies=min(report.missing_copies, 1), shards=None), shards and (
        [*map(bool, (shards.peering, shards.unavailable, shards.recovering, shards.deferred))],
        [*map(bool, (shards.undersized, shards.unreadable_objects, shards.truncated))],
        [
            (each.node_id, each.needed, *map(bool, (each.held_shards, each.lost_shards, each.at_risk_shards)))
            for each in shards.dependencies
        ],
    )
