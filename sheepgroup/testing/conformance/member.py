"""A member process: one driver under a minimal group layer, which runs commands and writes a trace."""

import asyncio
import itertools
import json
import os
import pkgutil
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from sheepgroup.driver import (
    DEFAULT_PATIENCE_S,
    INCARNATION_BYTES,
    Driver,
    DriverError,
    DriverSettings,
    Event,
    Evicted,
    Incarnation,
    Message,
    View,
)
from sheepgroup.testing.conformance import trace
from sheepgroup.testing.conformance.rules import CLOCK_SLACK_S
from sheepgroup.testing.conformance.trace import fingerprint

STANDING = b"standing "
LEASE_POLL_S = 0.05
_FILLER = os.urandom(251)


class CommandRunner:
    def __init__(self, setup: trace.Setup) -> None:
        self._trace = open(setup.trace, "ab", buffering=0)  # noqa: SIM115
        self._serial = itertools.count()
        self._in_sync_method = self._in_view = self._leaving = False
        self._standing: tuple[frozenset[Incarnation], bool] | None = None
        self._last_lease = self._last_confirmed = 0.0
        self._flood: asyncio.Task[None] | None = None
        driver_type: type[Driver] = pkgutil.resolve_name(setup.driver)
        options = msgspec.convert(setup.options, driver_type.options_type)
        settings = DriverSettings(
            setup.target,
            setup.name,
            setup.host,
            setup.port,
            setup.keys,
            setup.timeout_s or driver_type.default_timeout_s,
            options=options,
            adaptive=setup.timeout_s is None and driver_type.default_timeout_s < DEFAULT_PATIENCE_S,
        )
        self.driver = driver_type(settings, self._deliver, self.fail)

    def write(self, entry: trace.Entry) -> None:
        self._trace.write(msgspec.json.encode(entry) + b"\n")

    def fail(self, error: DriverError) -> None:
        self.write(trace.Failed(str(error)))

    async def join(self) -> None:
        self._join()

    async def leave(self) -> None:
        await self.stop_flood()
        self._in_view, self._leaving = False, True
        self.write(trace.Leaving())
        await self.driver.leave()
        self._leaving = False

    async def close(self) -> None:
        await self.driver.close()
        self._in_view = False

    async def send(self, sizes: list[int]) -> None:
        self._send([self._payload(size) for size in sizes])

    async def flood(self, size: int, pause_s: float) -> None:
        self._flood = asyncio.create_task(self._keep_sending(size, pause_s))

    async def stop_flood(self) -> None:
        if self._flood:
            self._flood.cancel()

    async def announce_standing(self, running: bool, admitted: list[str]) -> None:
        self._send([STANDING + json.dumps([running, admitted, next(self._serial)]).encode()])

    async def expel(self, member: str) -> None:
        self._call_sync(self.driver.expel, bytes.fromhex(member))

    async def give_up(self) -> None:
        self._call_sync(self.driver.give_up)

    async def remember(self, word: str, times: int = 1) -> None:
        self._call_sync(self.driver.remember, word.encode() * times)

    async def recall(self) -> bytes:
        return self.driver.recall()

    async def ping(self) -> None:
        self._call_sync(self.driver.report)

    async def watch_lease(self) -> None:
        while True:
            self._note_lease()
            self._note_confirmation()
            await asyncio.sleep(LEASE_POLL_S)

    def _note_lease(self) -> None:
        before = time.monotonic()
        until = self.driver.lease_until()
        now = time.monotonic()
        if not self._in_view and not self._leaving and until > now:
            self.write(trace.Violation("It holds a lease outside a view."))
        if self._in_view and until != self._last_lease and until > before:
            self._last_lease = until
            self.write(trace.Lease(until, now, self.driver.lease_s))

    def _note_confirmation(self) -> None:
        at, lease_s = self.driver.confirmed_at(), self.driver.lease_s
        now = time.monotonic()
        if self.driver.timeout_s > lease_s:
            self.write(trace.Violation("Its timeout_s is longer than its lease_s."))
        # Older values say nothing: the default `confirmed_at` gives one whenever there is no lease.
        if at <= now - lease_s or self._leaving:
            return
        if at > now + CLOCK_SLACK_S:
            self.write(trace.Violation("Its confirmed_at is in the future."))
        elif not self._in_view:
            self.write(trace.Violation("It has a confirmed_at outside a view."))
        elif at != self._last_confirmed:
            self._last_confirmed = at
            self.write(trace.Confirmed(at))

    async def _keep_sending(self, size: int, pause_s: float) -> None:
        while True:
            await self.driver.drain()
            self._send([self._payload(size) for _ in range(8)])
            await asyncio.sleep(pause_s if self._in_view else LEASE_POLL_S)

    def _payload(self, size: int) -> bytes:
        pattern = next(self._serial).to_bytes(8, "little") + _FILLER
        return (pattern * (size // len(pattern) + 1))[:size]

    def _send(self, payloads: list[bytes]) -> None:
        if self._in_view:
            self.write(trace.Sent([fingerprint(payload) for payload in payloads]))
        for payload in payloads:
            self._call_sync(self.driver.send, payload)

    def _join(self) -> None:
        incarnation = os.urandom(INCARNATION_BYTES)
        self._standing = None
        self.write(trace.Joining(incarnation))
        self._call_sync(self.driver.join, incarnation)

    def _call_sync(self, method: Callable[..., object], *arguments: Any) -> None:
        self._in_sync_method = True
        try:
            method(*arguments)
        finally:
            self._in_sync_method = False

    def _deliver(self, events: Sequence[Event]) -> None:
        if self._in_sync_method:
            self.write(trace.Violation("It delivered from inside one of its plain methods."))
        for kind, run in itertools.groupby(events, type):
            if kind is Message:
                self._take_messages([event for event in run if isinstance(event, Message)])
                continue
            for event in run:
                if isinstance(event, View):
                    self._take_view(event)
                elif isinstance(event, Evicted):
                    self._in_view = False
                    self.write(trace.SawEviction(event.reason))
                    self._join()

    def _take_view(self, view: View) -> None:
        self._in_view = True
        plain = View(view.number, view.members, view.joined, dict(view.left))
        self.write(trace.SawView(plain, time.monotonic()))
        if self._standing:
            self._set_standing(self._standing[0].intersection(view.members), self._standing[1])

    def _take_messages(self, messages: list[Message]) -> None:
        self.write(trace.SawMessages([(each.sender, fingerprint(each.payload)) for each in messages]))
        for message in messages:
            if message.payload.startswith(STANDING):
                running, admitted, _ = json.loads(message.payload.removeprefix(STANDING))
                self._set_standing(frozenset(map(bytes.fromhex, admitted)), running)
                self._send([self._payload(16)])

    def _set_standing(self, admitted: frozenset[Incarnation], running: bool) -> None:
        self._standing = (admitted, running)
        self._call_sync(self.driver.set_standing, admitted, running)


async def _hold_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """The daemon listens on its address, and a driver may watch that to learn of a death."""
    try:
        while await reader.read(4096):
            pass
    except ConnectionError:
        pass
    writer.close()


async def main(setup: trace.Setup) -> None:
    loop = asyncio.get_running_loop()
    runner = CommandRunner(setup)

    def uncaught(_: object, context: dict[str, Any]) -> None:
        loop.default_exception_handler(context)
        runner.write(trace.Violation(f"{context['message']}: {context.get('exception')!r}"))

    loop.set_exception_handler(uncaught)
    commands = asyncio.StreamReader(limit=1 << 24)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(commands), sys.stdin)
    await asyncio.start_server(_hold_connection, setup.host, setup.port)
    try:
        await runner.driver.open()
    except DriverError as error:
        runner.fail(error)
        return
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(runner.watch_lease())
        while line := await commands.readline():
            name, *arguments = json.loads(line)
            began = time.monotonic()
            answer = await getattr(runner, name)(*arguments)
            runner.write(trace.Done(time.monotonic() - began, answer))
        os._exit(0)


if __name__ == "__main__":
    asyncio.run(main(msgspec.json.decode(sys.argv[1], type=trace.Setup)))
