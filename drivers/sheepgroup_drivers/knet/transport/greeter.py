"""Greetings: dialling addresses, and agreeing on a session with whoever has the key.

Each side gives the other a token, and a session begins when a greeting echoes ours. Until then a caller has
cost one small entry, and our answers go only to the address sealed in its greeting. So whoever replays a
recording is never answered, even by a process too young to have seen it before.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf

from sheepgroup_drivers.knet.transport.address import Endpoint
from sheepgroup_drivers.knet.transport.events import PeerId, Transmit
from sheepgroup_drivers.knet.transport.seal import Keyring, ReplayWindow
from sheepgroup_drivers.knet.transport.wire import Greeting

MAX_IDLE_CALLERS = 1024
FIRST_DIAL_S = 0.05
SELF_DIAL_S = 30.0


@dataclass(slots=True)
class Caller:
    id: PeerId
    token: int
    window: ReplayWindow = field(default_factory=ReplayWindow)


@dataclass(slots=True)
class _Dial:
    number: int
    due_at: float = -inf
    interval_s: float = FIRST_DIAL_S
    peer: PeerId | None = None


class Greeter:
    def __init__(self, keyring: Keyring, addresses: Sequence[str]) -> None:
        self.deadline = inf
        self._keyring = keyring
        self._addresses = addresses
        self._numbers = itertools.count()
        self._tokens = itertools.count(1)
        self._dials: dict[str, _Dial] = {}
        self._dial_numbers = itertools.count(1)
        self._idle: dict[PeerId, Caller] = {}
        """Callers that are not peers, or not any more; oldest first."""

    def caller(self, peer: PeerId) -> Caller:
        if peer not in self._idle:
            self.keep(Caller(peer, next(self._tokens)))
        return self._idle[peer]

    def take(self, peer: PeerId) -> Caller:
        self.caller(peer)
        return self._idle.pop(peer)

    def keep(self, caller: Caller) -> None:
        self._idle[caller.id] = caller
        if len(self._idle) > MAX_IDLE_CALLERS:
            del self._idle[next(iter(self._idle))]

    def renew(self, caller: Caller) -> None:
        """Makes every packet of the caller's earlier sessions worthless."""
        caller.token = next(self._tokens)

    def greet(
        self,
        caller: Caller,
        link: int,
        to: Endpoint | str,
        echo: int,
        *,
        dial: int = 0,
        wants_answer: bool = True,
    ) -> Transmit:
        address = self._addresses[link]
        greeting = Greeting(
            next(self._numbers), link, address, caller.id, caller.token, echo, dial, wants_answer
        )
        return Transmit(link, to, [self._keyring.seal_greeting(greeting)], peer=caller.id)

    def add_contact(self, address: str) -> None:
        if address not in self._dials and address not in self._addresses:
            self._dials[address] = _Dial(next(self._dial_numbers))
            self.deadline = -inf

    def drop_contact(self, address: str) -> None:
        self._dials.pop(address, None)

    def answered(self, now: float, number: int, peer: PeerId | None) -> None:
        """A dial has reached that peer, or with None ourselves."""
        for dial in self._dials.values():
            if dial.number == number:
                dial.peer = peer
                dial.due_at = now + (self._longest_interval_s() if peer else SELF_DIAL_S)

    def dial(self, now: float, in_touch: Callable[[PeerId], bool]) -> list[Transmit]:
        """From every link, since an address does not say which network it is on."""
        transmits = []
        for address, dial in self._dials.items():
            if dial.due_at > now:
                continue
            if dial.peer and in_touch(dial.peer):
                # All on the same beat, so that they share one wake-up.
                dial.due_at, dial.interval_s = now // 1 + 1, FIRST_DIAL_S
                continue
            dial.due_at = now + dial.interval_s
            dial.interval_s = min(2 * dial.interval_s, self._longest_interval_s())
            for link, own in enumerate(self._addresses):
                greeting = Greeting(next(self._numbers), link, own, b"", 0, 0, dial.number, True)
                transmits.append(Transmit(link, address, [self._keyring.seal_greeting(greeting)]))
        self.deadline = min((dial.due_at for dial in self._dials.values()), default=inf)
        return transmits

    def _longest_interval_s(self) -> float:
        return max(0.5, 0.03 * len(self._dials))
