"""The failure detector: whom this member suspects, and whom the others report that they suspect.

In a small group every member watches every other. In a large one only the two relays do. The rest watch the
relays, and so learn of everyone; when neither relay is of use to them, they watch everyone themselves.
"""

from collections.abc import Callable
from enum import IntEnum

from msgspec import Struct
from msgspec.structs import replace

from sheepgroup_drivers.knet.channel import ViewChannel
from sheepgroup_drivers.knet.messages import HEALTHY, HealthReport, Member, PeerId
from sheepgroup_drivers.knet.timing import NEVER

# After an outage the transport takes a moment to retransmit, which is not the peer's fault.
_RESEND_ALLOWANCE_S = 0.5


class Suspicion(IntEnum):
    """How strongly a member is suspected. The values are on the wire."""

    LATE = 1
    """Not heard for half the timeout. It drops nobody, but helps to pick whom to drop at the timeout."""
    UNREACHABLE = 2
    """Its port refuses datagrams, which a firewall may do as well as a dead process."""
    SILENT = 3
    ENDED = 4
    """Certain: a later incarnation of its process, or another process at its address, has been heard."""


Suspicions = dict[int, int]


class MemberState(Struct):
    """What this member knows about another."""

    member: Member
    heard_at: float
    timeout_s: float
    """The last that it has announced."""
    stalled_since: float = NEVER
    """Since when it has acknowledged nothing on the reliable stream, even if its heartbeats arrive."""
    stuck_since: float = NEVER
    """`stalled_since`, moved later by our own pauses and the time allowed for retransmission."""
    port_refused: bool = False
    ended: bool = False
    leaving: bool = False
    timestamp: float | None = None
    health: HealthReport = HEALTHY
    suspicions: Suspicions = {}


class FailureDetector:
    def __init__(self, now: float, channel: ViewChannel, earlier: FailureDetector | None) -> None:
        self._channel = channel
        self._size = len(channel.members)
        known = {state.member.incarnation: state for state in earlier.states.values()} if earlier else {}
        watched = {state.member.incarnation for state in earlier.watched.values()} if earlier else set()
        self.states: dict[int, MemberState] = {}
        self.watched: dict[int, MemberState] = {}
        """The members whose silence counts, and whose reports are kept."""
        self._accused: set[int] = set()
        """The members whose port has refused, or that have ended. They are watched, whoever they are."""
        for rank in channel.others:
            member = channel.members[rank]
            old = known.get(member.incarnation) or MemberState(member, now, member.patience_s)
            state = self.states[rank] = replace(old, timestamp=None, health=HEALTHY, suspicions={})
            if member.incarnation in watched:
                self.watched[rank] = state
            if state.port_refused or state.ended:
                self._accused.add(rank)
        self.suspicions: Suspicions = {}
        self.next_change_at = NEVER
        self.without_relays = False
        """Whether this member would rely on the relays, but must watch everyone for now."""
        self._useful_relays = channel.relays

    def shortest_timeout_s(self) -> float:
        return min((state.timeout_s for state in self.watched.values()), default=NEVER)

    def heard(self, now: float, rank: int) -> None:
        state = self.states[rank]
        state.heard_at, state.port_refused = now, False
        if not state.ended:
            self._accused.discard(rank)

    def note_refused(self, rank: int) -> None:
        self.states[rank].port_refused = True
        self._accused.add(rank)

    def note_ended(self, rank: int) -> None:
        self.states[rank].ended = True
        self._accused.add(rank)

    def check_streams(self, stalled_since: Callable[[PeerId], float]) -> None:
        for state in self.watched.values():
            if (since := stalled_since(state.member.peer)) != state.stalled_since:
                state.stalled_since, state.stuck_since = since, since + _RESEND_ALLOWANCE_S

    def discount_pause(self, now: float, paused_s: float) -> None:
        """A paused process hears nobody, so its own pause does not count as the others' silence."""
        for state in self.watched.values():
            state.heard_at = min(now, state.heard_at + paused_s)
            state.stuck_since += paused_s

    def on_report(self, rank: int, health: HealthReport) -> list[int]:
        """Stores a member's report. Returns the ranks that it newly finds unreachable, for us to probe."""
        state = self.states[rank]
        before = state.suspicions
        state.health = health
        state.leaving |= health.leaving
        state.suspicions = {
            about: level for about, level in enumerate(health.suspicions[: self._size]) if level
        }
        newly_refused = []
        for about, level in state.suspicions.items():
            if about in self.states and level != before.get(about):
                if level == Suspicion.ENDED:
                    self.note_ended(about)
                elif level == Suspicion.UNREACHABLE and about in self.watched:
                    newly_refused.append(about)
        return newly_refused

    def update_watched(self, now: float, own_timeout_s: float, *, proposing: bool) -> None:
        """Decides whom to watch. A proposer waits for every member that stays, so it must watch them all."""
        channel = self._channel
        if channel.relies_on_relays:
            self._useful_relays = tuple(filter(self._is_useful, channel.relays))
            self.without_relays = proposing or not self._useful_relays
        if channel.relies_on_relays and not self.without_relays:
            wanted = self._accused.union(channel.relays)
        elif len(self.watched) < len(self.states):
            wanted = set(self.states)
        else:
            return
        for rank in self.watched.keys() - wanted:
            # Nothing will bring its report up to date, and an old suspicion would look like a bad link.
            state = self.watched.pop(rank)
            state.health, state.suspicions = HEALTHY, {}
        for rank in sorted(wanted - self.watched.keys()):
            state = self.watched[rank] = self.states[rank]
            state.heard_at, state.stalled_since, state.stuck_since = now, NEVER, NEVER
            # Its timeout may have grown with the group since we last heard it, as ours would have.
            state.timeout_s = min(state.member.patience_s, max(state.timeout_s, own_timeout_s))

    def _is_useful(self, relay: int) -> bool:
        """Whether the relay will renew our lease, and propose the next view if one is needed."""
        state = self.states[relay]
        return not (
            relay in self.suspicions
            or self._channel.me in state.suspicions
            or state.leaving
            or state.health.recently_isolated
            or state.health.excluded
        )

    def update_suspicions(self, now: float, heartbeat_s: float) -> bool:
        """Returns whether one has worsened to more than LATE, which the others should hear at once."""
        # A member may pause just before its heartbeat is due. Without this grace, a pause shorter than the
        # timeout could get it dropped.
        grace_s = 1.25 * heartbeat_s
        suspicions: Suspicions = {}
        self.next_change_at = NEVER
        for rank, state in self.watched.items():
            since, timeout_s = min(state.heard_at, state.stuck_since), state.timeout_s
            if state.ended:
                suspicions[rank] = Suspicion.ENDED
            elif state.port_refused or now >= since + timeout_s / 2:
                silent_at = since + timeout_s + grace_s
                if now >= silent_at:
                    suspicions[rank] = Suspicion.SILENT
                else:
                    suspicions[rank] = Suspicion.UNREACHABLE if state.port_refused else Suspicion.LATE
                    self.next_change_at = min(self.next_change_at, silent_at)
        before, self.suspicions = self.suspicions, suspicions
        return any(level > before.get(rank, Suspicion.LATE) for rank, level in suspicions.items())

    def packed_suspicions(self) -> bytes:
        return bytes(self.suspicions.get(rank, 0) for rank in range(self._size)) if self.suspicions else b""

    def reachable(self, me: int, tolerated: int = 0) -> set[int]:
        """This member, and each other for which neither suspects the other more strongly than `tolerated`.

        One that is not watched counts unless every useful relay suspects it.
        """
        reached = {me} | {
            rank
            for rank, state in self.watched.items()
            if self.suspicions.get(rank, 0) <= tolerated and state.suspicions.get(me, 0) <= tolerated
        }
        if unwatched := self.states.keys() - self.watched.keys():
            for relay in self._useful_relays:
                suspicions = self.states[relay].suspicions
                reached |= unwatched - {rank for rank, level in suspicions.items() if level > tolerated}
        return reached

    def watches(self, reporter: int, rank: int) -> bool:
        """Whether another member would report it if `rank` failed."""
        relays = self._channel.relays
        return not relays or rank in relays or reporter in relays or self.states[reporter].health.watches_all
