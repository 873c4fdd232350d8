"""Starts member processes, sends them commands and signals, and reads their traces."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from sheepgroup.driver import Departure, Incarnation
from sheepgroup.testing.cluster_host import PATIENCE_S, Ports, Processes, kill_all, process_stat, wait_until
from sheepgroup.testing.conformance import rules, trace
from sheepgroup.testing.conformance.rules import DeliveredView, IncarnationLog, require

HOST = "127.0.0.1"
KEY = b"k" * 32
SLOTS = 5
_ENTRIES = msgspec.json.Decoder(trace.AnyEntry)


class Member:
    """One process, which joins again by itself whenever it is evicted."""

    def __init__(self, setup: trace.Setup, processes: Processes) -> None:
        self.name = setup.name
        self.histories: list[IncarnationLog] = []
        self.failures: list[str] = []
        self.done: list[trace.Done] = []
        self._commands = 0
        self.killed = False
        self._unfinished_line = b""
        self._trace = open(setup.trace, "x+b", buffering=0)  # noqa: SIM115
        self._process = processes.spawn(
            [sys.executable, "-m", f"{__package__}.member", msgspec.json.encode(setup).decode()],
            stdin=subprocess.PIPE,
            bufsize=0,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        )

    @property
    def history(self) -> IncarnationLog:
        return self.histories[-1]

    @property
    def incarnation(self) -> Incarnation:
        return self.history.incarnation

    @property
    def idle(self) -> bool:
        return len(self.done) == self._commands

    def command(self, *words: object) -> None:
        assert self._process.stdin
        self._commands += 1
        self._process.stdin.write(json.dumps(words).encode() + b"\n")

    def kill(self) -> None:
        self.killed = True
        kill_all([self._process.pid])

    def freeze(self) -> None:
        self._process.send_signal(signal.SIGSTOP)
        wait_until(lambda: process_stat(self._process.pid)[0] == b"T", f"{self.name} to stop")

    def thaw(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def read(self) -> None:
        exited = self._process.poll() is not None
        *lines, self._unfinished_line = (self._unfinished_line + self._trace.read()).split(b"\n")
        for line in lines:
            self._take(_ENTRIES.decode(line))
        require(not exited or self.killed or self.failures, f"{self.name} crashed; see its error output.")

    def close(self) -> None:
        self._trace.close()

    def _take(self, entry: trace.AnyEntry) -> None:
        if isinstance(entry, trace.Seen):
            require(not self.history.ended, f"{self.history} had an event after it left or was evicted.")
        match entry:
            case trace.Joining(incarnation):
                self.histories.append(IncarnationLog(self.name, incarnation))
            case trace.SawView(view, at):
                self.history.views.append(DeliveredView(view, at))
            case trace.SawMessages(messages):
                require(self.history.views, f"{self.history} had a message before its first view.")
                self.history.views[-1].messages += messages
                for sender, fingerprint in messages:
                    self.history.received[sender].append(fingerprint)
            case trace.SawEviction(reason):
                self.history.ended, self.history.eviction = True, reason
            case trace.Leaving():
                self.history.ended = True
            case trace.Sent(fingerprints):
                self.history.sent += fingerprints
            case trace.Lease():
                self.history.leases.append(entry)
            case trace.Confirmed(at):
                self.history.confirmed_at = max(self.history.confirmed_at, at)
            case trace.Done():
                self.done.append(entry)
            case trace.Failed(text):
                self.failures.append(text)
            case trace.Violation(text):
                require(False, f"{self.name}: {text}")


class Group:
    """Each member runs in a numbered slot, whose address a restarted member keeps."""

    def __init__(
        self, folder: Path, driver: str, target: str, options: Mapping[str, Any], timeout_s: float
    ) -> None:
        self.timeout_s = timeout_s
        self.default_timeouts = False
        """Whether members start as with no `--timeout`, and not with `timeout_s`."""
        self.patience_s = PATIENCE_S
        self.everyone: list[Member] = []
        self._folder, self._driver, self._options = folder, driver, dict(options)
        self._ports, self._processes = Ports(), Processes()
        self._slots = [self._ports.reserve() for _ in range(SLOTS)]
        self._target = target.replace("{peers}", ",".join(f"{HOST}:{port}" for port in self._slots))

    def start(self, slot: int, *, keys: Sequence[bytes] = (KEY,), timeout_s: float | None = None) -> Member:
        setup = trace.Setup(
            driver=self._driver,
            target=self._target,
            name=f"n{slot}",
            host=HOST,
            port=self._slots[slot],
            keys=tuple(keys),
            timeout_s=timeout_s or (None if self.default_timeouts else self.timeout_s),
            options=self._options,
            trace=str(self._folder / f"{len(self.everyone)}-n{slot}.trace"),
        )
        self.everyone.append(member := Member(setup, self._processes))
        member.command("join")
        return member

    def form(self, size: int, *, running: bool = True) -> list[Member]:
        members = [self.start(slot) for slot in range(size)]
        self.gather(*members, running=running)
        return members

    def gather(self, *members: Member, running: bool = True) -> None:
        """Waits until these alone share a view, and the driver knows that all of them are admitted."""
        while True:
            self.wait_view(*members)
            view = members[0].history.view
            self.quiesce(*members)
            self.do(
                members[0], "announce_standing", running, [member.incarnation.hex() for member in members]
            )
            self.quiesce(*members)
            if all(member.history.view == view for member in members):
                return

    def quiesce(self, *members: Member) -> None:
        """Waits until each of these has delivered all that each has sent, or the view changes."""
        view = members[0].history.view
        for member in members:
            self.do(member, "send", [24])
        self.wait(
            lambda: (
                any(each.history.view != view for each in members)
                or all(self._has_received_all(each, members) for each in members)
            ),
            "every message to reach every member",
        )

    def do(self, member: Member, *words: object) -> float:
        """Runs a command in the member, and returns how long it took there."""
        member.command(*words)
        self.wait(lambda: member.idle, f"{member.name} to {words[0]}")
        return member.done[-1].took_s

    def wait_view(self, *members: Member) -> None:
        def shared() -> bool:
            if not all(member.histories and member.history.view for member in members):
                return False
            view = members[0].history.views[-1].view
            alone = set(view.members) == {member.incarnation for member in members}
            return alone and all(member.history.view == view for member in members)

        self.wait(shared, "a view of " + ", ".join(member.name for member in members))

    def wait_departure(self, gone: Incarnation, *watchers: Member) -> Departure | None:
        histories = [watcher.history for watcher in watchers]
        self.wait(
            lambda: all(history.departure_of(gone) for history in histories), "the view that drops a member"
        )
        return histories[0].departure_of(gone)

    def wait(self, condition: Callable[[], object], what: str, timeout_s: float | None = None) -> None:
        def read_and_test() -> object:
            self.read()
            return condition()

        wait_until(read_and_test, lambda: f"{what}\n{self.describe()}", timeout_s or self.patience_s)

    def read(self) -> None:
        for member in self.everyone:
            member.read()

    def describe(self) -> str:
        histories = [history for member in self.everyone for history in member.histories]
        names = {history.incarnation: str(history) for history in histories}
        lines = [f"{member.name} failed: {text}" for member in self.everyone for text in member.failures]
        for history in histories:
            lines.append(f"{history} sent {len(history.sent)}; evicted: {history.eviction}")
            for delivered in history.views:
                view = delivered.view
                left = {names.get(member): why.value for member, why in view.left.items()}
                members = [names.get(member) for member in view.members]
                lines.append(
                    f"  view {view.number} {members} left {left}: {len(delivered.messages)} messages"
                )
        return "\n".join(lines)

    def check(self) -> None:
        """Stops all members at one instant, and checks all that they saw against the rules."""
        self.read()
        for member in self.everyone:
            member.killed = True
        self._processes.close()
        self.read()
        try:
            rules.check([history for member in self.everyone for history in member.histories])
        except rules.ContractBroken as broken:
            broken.add_note(self.describe())
            raise

    def close(self) -> None:
        self._processes.close()
        self._ports.close()
        for member in self.everyone:
            member.close()

    @staticmethod
    def _has_received_all(member: Member, senders: Sequence[Member]) -> bool:
        received = member.history.received
        return all(received.get(each.incarnation, [])[-1:] == each.history.sent[-1:] for each in senders)
