"""What one member knows of the health of the others: its own opinions, and those that they report."""

from collections.abc import Callable
from enum import IntEnum

from msgspec import Struct
from msgspec.structs import replace

from sheepgroup_drivers.knet.circle import Circle
from sheepgroup_drivers.knet.messages import WELL, Condition, Member, PeerId
from sheepgroup_drivers.knet.timing import NEVER

# After an outage the transport takes a moment to send again.
_RESEND_ALLOWANCE_S = 0.5


class Opinion(IntEnum):
    """Of a member that is not heard as it should be."""

    LATE = 1
    """For half the timeout. It drops nobody, but shows who is the odd one out when the timeout comes."""
    UNREACHABLE = 2
    """Its port refuses datagrams, which a firewall may do as well as a dead process."""
    SILENT = 3
    ENDED = 4
    """Proven: a later incarnation or process has spoken from its place."""


Opinions = dict[int, int]


class Fellow(Struct):
    member: Member
    heard_at: float
    stalled_since: float = NEVER
    """Since when it has taken nothing from the reliable stream, even if its beats arrive."""
    stuck_since: float = NEVER
    """The same, less the time that is not its fault."""
    refuses: bool = False
    ended: bool = False
    leaving: bool = False
    stamp: float | None = None
    condition: Condition = WELL
    opinions: Opinions = {}


class Watch:
    def __init__(self, now: float, circle: Circle, beat_s: float, earlier: Watch | None) -> None:
        # A pause just short of the timeout may begin just before a beat is due.
        self._grace_s = 1.25 * beat_s
        self._size = len(circle.members)
        known = {fellow.member.incarnation: fellow for fellow in earlier.fellows.values()} if earlier else {}
        self.fellows: dict[int, Fellow] = {}
        for place in circle.others:
            member = circle.members[place]
            old = known.get(member.incarnation) or Fellow(member, now)
            self.fellows[place] = replace(old, stamp=None, condition=WELL, opinions={})
        self.opinions: Opinions = {}
        self.next_change_at = NEVER

    def check_streams(self, stalled_since: Callable[[PeerId], float]) -> None:
        for fellow in self.fellows.values():
            if (since := stalled_since(fellow.member.peer)) != fellow.stalled_since:
                fellow.stalled_since, fellow.stuck_since = since, since + _RESEND_ALLOWANCE_S

    def excuse(self, now: float, paused_s: float) -> None:
        """Time for which this process did not run counts against nobody."""
        for fellow in self.fellows.values():
            fellow.heard_at = min(now, fellow.heard_at + paused_s)
            fellow.stuck_since += paused_s

    def take_report(self, place: int, condition: Condition) -> list[int]:
        """Notes what a fellow says, and returns those whom it has newly found unreachable."""
        fellow = self.fellows[place]
        before = fellow.opinions
        fellow.condition = condition
        fellow.leaving |= condition.leaving
        fellow.opinions = {
            about: level for about, level in enumerate(condition.opinions[: self._size]) if level
        }
        news = []
        for about, level in fellow.opinions.items():
            if about in self.fellows and level != before.get(about):
                self.fellows[about].ended |= level == Opinion.ENDED
                if level == Opinion.UNREACHABLE:
                    news.append(about)
        return news

    def form_opinions(self, now: float) -> bool:
        """Says whether one has become so much worse that the others should hear of it at once."""
        opinions: Opinions = {}
        self.next_change_at = NEVER
        for place, fellow in self.fellows.items():
            since, timeout_s = min(fellow.heard_at, fellow.stuck_since), fellow.member.timeout_s
            if fellow.ended:
                opinions[place] = Opinion.ENDED
            elif fellow.refuses or now >= since + timeout_s / 2:
                silent_at = since + timeout_s + self._grace_s
                if now >= silent_at:
                    opinions[place] = Opinion.SILENT
                else:
                    opinions[place] = Opinion.UNREACHABLE if fellow.refuses else Opinion.LATE
                    self.next_change_at = min(self.next_change_at, silent_at)
        before, self.opinions = self.opinions, opinions
        return any(level > before.get(place, Opinion.LATE) for place, level in opinions.items())

    def packed_opinions(self) -> bytes:
        return bytes(self.opinions.get(place, 0) for place in range(self._size)) if self.opinions else b""

    def in_touch(self, me: int, worse_than: int = 0) -> set[int]:
        """This member, and those with whom neither side's opinion of the other is `worse_than` given."""
        return {me} | {
            place
            for place, fellow in self.fellows.items()
            if self.opinions.get(place, 0) <= worse_than and fellow.opinions.get(me, 0) <= worse_than
        }
