"""One node of the group layer. It takes events and the time, and leaves effects for its shell to carry out.

After any call, the shell calls `tick` and drains `take_effects`; it ticks again no later than `wake_at`.
"""

import itertools
import math
from collections.abc import Sequence

from msgspec import structs

from sheepgroup.driver import Event, Evicted, Message
from sheepgroup.errors import Unavailable
from sheepgroup.group.context import Context
from sheepgroup.group.effects import Effect, Exit, Join, Leave, LockNews, Say, TellSession
from sheepgroup.group.initiative import Initiative, Wish
from sheepgroup.group.messages import Acquire, Farewell, Release, Shutdown
from sheepgroup.group.sessions import Sessions
from sheepgroup.group.stay import Dismissal, Request, Stay


class Node:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.sessions = Sessions(context.effects, self._send_for_session)
        self.stay: Stay | None = None
        self.initiative: Initiative | None = None
        self.able = False
        """Whether the node could serve: it has its storage node, or needs none."""
        self.stopping: Dismissal | None = None
        self.away = ""
        """Why the last stay ended; empty before the first has."""
        self._emit = context.effects.append
        self._tickets = itertools.count()
        self._leaving = False
        self._exited = False

    def take_effects(self) -> list[Effect]:
        effects = self.context.effects.copy()
        self.context.effects.clear()
        return effects

    def wake_at(self) -> float:
        if not self.initiative:
            return math.inf
        return min(self.initiative.wake_at(), self.sessions.wake_at(), self._disk_deadline())

    # What happens to the node

    def enter(self, now: float, store_address: str = "") -> None:
        """From now on the node joins, and joins again whenever it is dropped."""
        self.able = True
        self.context.member = structs.replace(self.context.member, store_address=store_address)
        self.tick(now)

    def withdraw(self, now: float, reason: str) -> None:
        """Leaves at once, until the next `enter`. `reason` is a phrase for the epoch log."""
        self.able = False
        self._leave(reason)
        self.tick(now)

    def stop(self, now: float, reason: str) -> None:
        """Says goodbye once the lock holders have stopped, and then exits."""
        self._begin_stopping(Dismissal(reason))
        self.tick(now)

    def deliver(self, now: float, events: Sequence[Event]) -> None:
        for event in events:
            if not (stay := self.stay):
                break
            if isinstance(event, Message):
                stay.on_message(event, now)
            elif isinstance(event, Evicted):
                self._emit(Say(f"Dropped from the group, and joining again: {event.reason}"))
                self._end_stay(f"This node was dropped from its group: {event.reason}")
            else:
                stay.on_view(event, now)
            if stay.dismissal:
                self._begin_stopping(stay.dismissal)
        self.tick(now)

    def stored(self, now: float) -> None:
        self.context.journal.stored(now)
        if self.stay:
            self.stay.changed = True
        self.tick(now)

    def left(self, now: float) -> None:
        self._leaving = False
        self.tick(now)

    def tick(self, now: float) -> None:
        if self.stay and self.stay.state:
            self.sessions.tick(now, self.stay.state.locks)
        if now >= self._disk_deadline():
            self._leave(f"its disk did not answer for {self.context.timeout_s:.1f} s")
        if self.stopping and self.sessions.idle:
            self._leave("")
        if self.initiative:
            self.initiative.act(now)
        elif not self._leaving and self.context.journal.idle:
            self._join_or_exit()

    # What clients ask. A ticket is answered by an `Answer`.

    def request(self, message: Request) -> int:
        """Raises `Unavailable` unless the node is a member; for a shutdown, being gathered will do."""
        stay = self.stay
        seated = stay and stay.state and stay.me in stay.state.seats
        if not stay or not (seated if isinstance(message, Shutdown) else stay.warm) or self.stopping:
            raise Unavailable("This node is not a member of a running cluster.")
        ticket = next(self._tickets)
        stay.request(message, ticket)
        return ticket

    def order(self, ordered_by: str, *, copies: int = 0, parent: bytes = b"") -> int:
        """Formats the cluster, or with `parent` forces it to start from the record with that hash."""
        if not self.stay or not self.initiative:
            raise Unavailable("This node is not in a group.")
        self.initiative.end_wish(Unavailable("A later order took this one's place; see `cluster info`."))
        wish = Wish(next(self._tickets), self.context.random_bytes(16).hex(), ordered_by, copies, parent)
        self.initiative.wish, self.stay.changed = wish, True
        return wish.ticket

    def cancel_order(self, ticket: int) -> None:
        """Keeps an order that nobody waits for any more from being carried out much later."""
        if self.initiative and self.initiative.wish and self.initiative.wish.ticket == ticket:
            self.initiative.wish = None

    def renew(self, now: float, session: int, driver_lease_until: float) -> float:
        """For how long the session's locks are safe from now."""
        self.tick(now)  # What has run out is lost before anything is renewed.
        member = self.stay is not None and self.stay.warm and not self.stopping
        return self.sessions.renew(session, now, driver_lease_until if member else -math.inf)

    def acquire(
        self, session: int, request: int, name: str, shared: bool, process: str, wait_until: float
    ) -> None:
        if self.stay and self.stay.warm and not self.stopping:
            self.sessions.acquire(
                session, request, self.stay.me, Acquire(name, b"", shared, process), wait_until
            )
        else:
            reason = "This node is not a member of a running cluster."
            self._emit(TellSession(session, request, LockNews.UNAVAILABLE, reason=reason))

    def _send_for_session(self, message: Acquire | Release) -> None:
        if self.stay:
            self.stay.send(message)

    def _disk_deadline(self) -> float:
        since = self.context.journal.writing_since
        return math.inf if since is None or not self.stay else since + self.context.timeout_s

    def _begin_stopping(self, dismissal: Dismissal) -> None:
        if not self.stopping:
            self.stopping = dismissal
            self.sessions.revoke_all(f"Its node is stopping. {dismissal.reason}")

    def _join_or_exit(self) -> None:
        if self.stopping:
            if not self._exited:
                self._exited = True
                self._emit(Exit(self.stopping.reason if self.stopping.refused else None))
        elif self.able:
            self.stay = Stay(self.context, self.sessions)
            self.initiative = Initiative(self.context, self.stay)
            self._emit(Join(self.stay.me))

    def _leave(self, reason: str) -> None:
        if not self.stay:
            return
        if reason:
            self._emit(Say(f"Leaving the group: {reason}."))
            self.stay.send(Farewell(reason))
        self._end_stay(f"This node left its group: {reason}." if reason else "This node is stopping.")
        self._leaving = True
        self._emit(Leave())

    def _end_stay(self, reason: str) -> None:
        assert self.stay and self.initiative
        self.stay.end(reason)
        self.initiative.end_wish(Unavailable(f"{reason} See `cluster info` for what became of the order."))
        self.stay, self.initiative, self.away = None, None, reason
        self.sessions.forget_all(reason)
