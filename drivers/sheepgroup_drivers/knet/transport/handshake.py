"""The handshake: dialling addresses, and agreeing on a session with any process that has the key.

Its packets are called greetings. Each side gives the other a token, and a session begins when a greeting
echoes ours. Until then the sender costs one small entry, and our answers go only to the address sealed in its
greeting. So whoever replays a recorded greeting gets no answer, even from a process that has not seen it
before.
"""

import itertools
from collections.abc import Callable, Sequence
from math import inf

from msgspec import Struct, field

from sheepgroup.hosts import Endpoint
from sheepgroup_drivers.knet.transport.events import PeerId, Transmit
from sheepgroup_drivers.knet.transport.notices import Notices
from sheepgroup_drivers.knet.transport.seal import Keyring, ReplayWindow
from sheepgroup_drivers.knet.transport.wire import Greeting

MAX_IDLE_HANDSHAKES = 1024
FIRST_DIAL_S = 0.05
ALIAS_SLOWDOWN = 10
UNANSWERED_S = 5.0


class HandshakeState(Struct):
    """For one remote process: the token that we gave it, and which of its greetings we have seen."""

    id: PeerId
    token: int
    window: ReplayWindow = field(default_factory=ReplayWindow)


class _Dial(Struct):
    number: int
    sent_at: float = -inf
    due_at: float = -inf
    interval_s: float = FIRST_DIAL_S
    peer: PeerId | None = None
    trusted_until: float = -inf
    """Until then `peer` is taken to be at this address, which is not dialled while it is connected."""


class Handshaker:
    def __init__(self, keyring: Keyring, addresses: Sequence[str], notices: Notices) -> None:
        self.deadline = inf
        self._keyring = keyring
        self._addresses = addresses
        self._notices = notices
        self._warn_no_answer_at: float | None = None
        """When to warn that nobody has answered. Infinite after the warning, or after an answer."""
        self._numbers = itertools.count()
        self._tokens = itertools.count(1)
        self._dials: dict[str, _Dial] = {}
        self._dial_numbers = itertools.count(1)
        self._idle: dict[PeerId, HandshakeState] = {}
        """The handshakes of processes that are not peers, or no longer; oldest first."""

    def handshake(self, peer: PeerId) -> HandshakeState:
        if peer not in self._idle:
            self.keep(HandshakeState(peer, next(self._tokens)))
        return self._idle[peer]

    def take(self, peer: PeerId) -> HandshakeState:
        """Hands the state over to a `Peer`, so that it cannot be evicted from the idle entries."""
        self.handshake(peer)
        return self._idle.pop(peer)

    def keep(self, handshake: HandshakeState) -> None:
        self._idle[handshake.id] = handshake
        if len(self._idle) > MAX_IDLE_HANDSHAKES:
            del self._idle[next(iter(self._idle))]

    def renew(self, handshake: HandshakeState) -> None:
        """Changes our token, so that no packet of an earlier session with this process is accepted."""
        handshake.token = next(self._tokens)

    def greet(
        self,
        handshake: HandshakeState,
        link: int,
        to: Endpoint | str,
        echo: int,
        *,
        dial: int = 0,
        wants_answer: bool = True,
    ) -> Transmit:
        address = self._addresses[link]
        greeting = Greeting(
            next(self._numbers), link, address, handshake.id, handshake.token, echo, dial, wants_answer
        )
        return Transmit(link, to, [self._keyring.seal_greeting(greeting)], peer=handshake.id)

    def add_contact(self, address: str) -> None:
        if address not in self._dials and address not in self._addresses:
            self._dials[address] = _Dial(next(self._dial_numbers))
            self.deadline = -inf

    def drop_contact(self, address: str) -> None:
        self._dials.pop(address, None)

    def answered(self, number: int, peer: PeerId, peer_address: str) -> None:
        """Notes which process answered a dial; it may be this one.

        If it advertises another address, the dialled one may be its alias, or somebody may have replayed our
        dial to it. In case of the latter, dialling slows down but does not stop.
        """
        interval_s = self._longest_interval_s()
        for address, dial in self._dials.items():
            if dial.number == number:
                dial.peer, dial.due_at = peer, dial.sent_at + interval_s
                is_alias = address != peer_address
                dial.trusted_until = dial.sent_at + ALIAS_SLOWDOWN * interval_s if is_alias else inf

    def note_session(self) -> None:
        self._warn_no_answer_at = inf

    def dial(self, now: float, is_connected: Callable[[PeerId], bool]) -> list[Transmit]:
        """Greets each contact that is due, on every link: an address does not say which network it is on."""
        self._warn_if_no_answer(now)
        transmits = []
        for address, dial in self._dials.items():
            if dial.due_at > now:
                continue
            if dial.peer and now < dial.trusted_until and is_connected(dial.peer):
                # Round to a whole second, so that all connected contacts are checked in one wake-up.
                dial.due_at, dial.interval_s = now // 1 + 1, FIRST_DIAL_S
                continue
            dial.sent_at, dial.due_at = now, now + dial.interval_s
            dial.interval_s = min(2 * dial.interval_s, self._longest_interval_s())
            for link, own in enumerate(self._addresses):
                greeting = Greeting(next(self._numbers), link, own, b"", 0, 0, dial.number, True)
                transmits.append(Transmit(link, address, [self._keyring.seal_greeting(greeting)]))
        self.deadline = min((dial.due_at for dial in self._dials.values()), default=inf)
        return transmits

    def _warn_if_no_answer(self, now: float) -> None:
        """A node with the wrong key is never answered, so silence is the only sign that it can report."""
        if self._warn_no_answer_at is None:
            self._warn_no_answer_at = now + UNANSWERED_S
        elif self._warn_no_answer_at <= now and (
            silent := [at for at, dial in self._dials.items() if not dial.peer]
        ):
            self._warn_no_answer_at = inf
            self._notices.log(
                f"No node has answered at {', '.join(silent)}. If one runs there, it has another cluster "
                "key (its log would say so), or UDP does not pass between it and this node.",
                warning=True,
            )

    def _longest_interval_s(self) -> float:
        return max(0.5, 0.03 * len(self._dials))
