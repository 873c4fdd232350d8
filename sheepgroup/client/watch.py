"""A watch that goes on through another member, with no gap in the epochs."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import grpc

from sheepgroup.client.connection import Connection
from sheepgroup.client.nodes import Nodes
from sheepgroup.errors import Unavailable, WrongState
from sheepgroup.rpc import group_pb2 as pb
from sheepgroup.rpc.group_pb2_grpc import GroupStub

_HEARTBEAT_S = 1.0
_SILENCE_S = 3 * _HEARTBEAT_S
_BETWEEN_ROUNDS_S = 0.25
_NOT_SERVING = (pb.STATUS_UNFORMATTED, pb.STATUS_ISOLATED, pb.STATUS_WAITING, pb.STATUS_SHUTDOWN)


class _Forked(WrongState):
    """Unlike a node that is only behind, this is no reason to try the next one."""


class ResumingWatch:
    def __init__(self, nodes: Nodes, from_term: int, notes: bool) -> None:
        self._nodes = nodes
        self._notes = notes
        self._next_term = from_term
        self._last_hash = b""
        self._told: pb.State | None = None
        self._served = False
        """Whether the node in use has shown a state that counts. Its messages are held back until then."""
        self._excuses: list[pb.State] = []
        """The states of the nodes that have not served in this round."""

    async def events(self) -> AsyncGenerator[pb.Event]:
        nodes, answered_at = self._nodes, time.monotonic()
        failures: list[Unavailable | WrongState] = []
        tries = 0
        while True:
            connection, self._served = nodes.current, False
            try:
                async with aclosing(self._follow(connection)) as events:
                    async for event in events:
                        if self._served:
                            tries, failures, self._excuses = 0, [], []
                        yield event
            except (Unavailable, WrongState) as error:
                if isinstance(error, _Forked) or connection.closed:
                    raise
                failures.append(error)
            nodes.failed(connection)
            if self._served or self._excuses:
                answered_at = time.monotonic()
            if self._served:
                reason = f"The watch has lost the node at {connection.address}, and goes on through another."
                yield self._state(
                    pb.State(status=pb.STATUS_ISOLATED, reason=reason, term=max(self._next_term - 1, 0))
                )
            tries += 1
            if tries < len(nodes.in_turn()):
                continue
            if behind := [failure for failure in failures if isinstance(failure, WrongState)]:
                raise behind[0]
            if self._excuses:
                # No node serves. Say why, in the words of one that is not stopping, if there is one.
                state = max(
                    self._excuses,
                    key=lambda each: (each.status != pb.STATUS_SHUTDOWN, each.status == pb.STATUS_WAITING),
                )
                if not self._told or self._told.status != state.status:
                    yield self._state(state)
                if state.status == pb.STATUS_SHUTDOWN:
                    return
            elif failures and time.monotonic() - answered_at > nodes.timeout:
                raise failures[-1]
            tries, failures, self._excuses = 0, [], []
            await asyncio.sleep(_BETWEEN_ROUNDS_S)

    async def _follow(self, connection: Connection) -> AsyncGenerator[pb.Event]:
        """The node's events, for as long as it serves."""
        async with aclosing(self._read(connection)) as events:
            async for event in events:
                if event.HasField("epoch"):
                    if self._take(event.epoch, connection):
                        yield event
                elif not event.HasField("state"):
                    if self._served:
                        yield event
                elif event.state.status in _NOT_SERVING:
                    self._excuses.append(event.state)
                    return
                elif event.state.term >= self._next_term - 1:
                    self._served = True
                    yield self._state(event.state)
                elif event.state.status == pb.STATUS_RUNNING:
                    raise WrongState(
                        f"This watch has seen term {self._next_term - 1}, but {connection.address} "
                        f"runs term {event.state.term}. Compare the histories, and watch again."
                    )

    async def _read(self, connection: Connection) -> AsyncGenerator[pb.Event]:
        # The last epoch is read again: another history that ends at the same term has no later one to check.
        from_term = self._next_term - 1 if self._last_hash else self._next_term
        request = pb.WatchRequest(from_term=from_term, notes=self._notes, heartbeat_s=_HEARTBEAT_S)
        call = connection.stub(GroupStub).Watch(request)
        seconds: float | None = min(_SILENCE_S, connection.timeout)
        beats = False  # A node of 0.1.1 sends none.
        try:
            while True:
                async with connection.within(seconds):
                    batch: Any = await call.read()
                if batch is grpc.aio.EOF:
                    raise Unavailable(f"The node at {connection.address} has stopped.")
                beats = beats or not batch.events
                seconds = _SILENCE_S if beats else None
                for event in batch.events:
                    yield event
        finally:
            call.cancel()

    def _take(self, epoch: pb.Epoch, connection: Connection) -> bool:
        """Checks the epoch against the last one, and says whether it is new."""
        is_new = epoch.term >= self._next_term
        if self._last_hash and self._last_hash != (epoch.parent_hash if is_new else epoch.hash):
            raise _Forked(
                f"Term {epoch.term} at {connection.address} is not of the history that this watch has "
                "seen: the node is of another cluster, or a start was forced. Compare the histories, and "
                "watch again."
            )
        self._next_term, self._last_hash = epoch.term + 1, epoch.hash
        if self._served and self._nodes.discovers:
            self._nodes.learn(epoch)
        return is_new

    def _state(self, state: pb.State) -> pb.Event:
        self._told = state
        return pb.Event(state=state)
