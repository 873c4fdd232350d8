"""The nodes that a client may use, and which of them it uses now."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import grpc

from sheepgroup.client.connection import Connection
from sheepgroup.errors import InvalidInput, LockLost, Unavailable
from sheepgroup.rpc.admin_pb2 import InfoRequest
from sheepgroup.rpc.admin_pb2_grpc import AdminStub
from sheepgroup.rpc.credentials import Credentials
from sheepgroup.rpc.group_pb2 import Epoch

type Call[T] = Callable[[Connection], Awaitable[T]]


class Nodes:
    def __init__(
        self,
        address: str | Sequence[str] | None,
        credentials: Credentials | None,
        timeout: float,
        *,
        keepalive: bool,
        discover: bool,
    ) -> None:
        given = [address] if address is None or isinstance(address, str) else list(dict.fromkeys(address))
        if not given:
            raise InvalidInput("A client needs the address of at least one node.")
        self.current = Connection(given[0], credentials, timeout, keepalive)
        self.timeout, self.discovers = timeout, discover
        self._connect = partial(
            Connection, credentials=self.current.credentials, timeout=timeout, keepalive=keepalive
        )
        self._given = [self.current, *map(self._connect, given[1:])]
        self._usable = self._given
        self._opened = {each.address: each for each in self._given}
        self._given_ids: set[str] = set()
        self._closed = False

    @property
    def several(self) -> bool:
        return len(self._usable) > 1

    def in_turn(self) -> list[Connection]:
        """All of them, beginning with the one in use."""
        first = self._usable.index(self.current) if self.current in self._usable else 0
        return self._usable[first:] + self._usable[:first]

    def after(self, connection: Connection) -> Connection:
        place = self._usable.index(connection) + 1 if connection in self._usable else 0
        return self._usable[place % len(self._usable)]

    def failed(self, connection: Connection) -> None:
        if connection is self.current:
            self.current = self.after(connection)

    async def change[T](self, call: Call[T]) -> T:
        """Makes the call only once, since one that failed may have taken effect. The next call moves on."""
        connection = self.current
        try:
            return await call(connection)
        except LockLost:
            raise  # The node has answered.
        except Unavailable:
            self.failed(connection)
            raise

    async def read[T](self, call: Call[T]) -> T:
        """Makes the call on one node after another, until one answers."""
        for _ in range(len(self._usable) - 1):
            with suppress(Unavailable):
                return await self.change(call)
        return await self.change(call)

    async def read_stream[T](
        self, start: Callable[[Connection], grpc.aio.UnaryStreamCall[Any, T]]
    ) -> AsyncGenerator[T]:
        """As `read`, but once a node has begun to answer, its failure ends the stream."""

        async def begin(connection: Connection) -> tuple[AsyncGenerator[T], T | None]:
            replies = connection.replies(start(connection))
            return replies, await anext(replies, None)

        replies, first = await self.read(begin)
        async with aclosing(replies):
            if first is not None:
                yield first
            async for reply in replies:
                yield reply

    async def discover(self) -> None:
        """Learns the members of the latest epoch."""

        async def ask(connection: Connection) -> None:
            info = await connection.answer(connection.stub(AdminStub).Info(InfoRequest()))
            if connection in self._given:
                self._given_ids.add(info.node.id)  # It may be listed under another address.
            self.learn(info.last)

        await self.read(ask)

    def learn(self, epoch: Epoch) -> None:
        """Adds the epoch's members, in place of those that were added before.

        If it has no others, those stay: they may come back, and a session that can move relies on `several`.
        """
        found = [member.address for member in epoch.members if member.id not in self._given_ids]
        if self._closed or set(found) <= {each.address for each in self._given}:
            return
        self._opened |= {each: self._connect(each) for each in found if each not in self._opened}
        self._usable = list(dict.fromkeys([*self._given, *(self._opened[each] for each in found)]))

    async def close(self) -> None:
        self._closed = True
        await asyncio.gather(*(each.close() for each in self._opened.values()))
