"""Member processes as a test sees them: started, ordered about, frozen, killed, and read."""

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
from sheepgroup.testing.conformance import journal, rules
from sheepgroup.testing.conformance.rules import Chapter, Stay, require

HOST = "127.0.0.1"
KEY = b"k" * 32
SEATS = 5
_ENTRIES = msgspec.json.Decoder(journal.AnyEntry)


class Member:
    """One process, which joins again by itself whenever it is evicted."""

    def __init__(self, setup: journal.Setup, processes: Processes) -> None:
        self.name = setup.name
        self.stays: list[Stay] = []
        self.failures: list[str] = []
        self.done: list[journal.Done] = []
        self._orders = 0
        self.killed = False
        self._unfinished_line = b""
        self._journal = open(setup.journal, "x+b", buffering=0)  # noqa: SIM115
        self._process = processes.spawn(
            [sys.executable, "-m", f"{__package__}.member", msgspec.json.encode(setup).decode()],
            stdin=subprocess.PIPE,
            bufsize=0,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        )

    @property
    def stay(self) -> Stay:
        return self.stays[-1]

    @property
    def incarnation(self) -> Incarnation:
        return self.stay.incarnation

    @property
    def idle(self) -> bool:
        return len(self.done) == self._orders

    def order(self, *words: object) -> None:
        assert self._process.stdin
        self._orders += 1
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
        *lines, self._unfinished_line = (self._unfinished_line + self._journal.read()).split(b"\n")
        for line in lines:
            self._take(_ENTRIES.decode(line))
        require(not exited or self.killed or self.failures, f"{self.name} crashed; see its error output.")

    def close(self) -> None:
        self._journal.close()

    def _take(self, entry: journal.AnyEntry) -> None:
        if isinstance(entry, journal.SawView | journal.SawMessages | journal.SawEviction):
            require(not self.stay.ended, f"{self.stay} had an event after it left or was evicted.")
        match entry:
            case journal.Joining(incarnation):
                self.stays.append(Stay(self.name, incarnation))
            case journal.SawView(view, at):
                self.stay.chapters.append(Chapter(view, at))
            case journal.SawMessages(messages):
                require(self.stay.chapters, f"{self.stay} had a message before its first view.")
                self.stay.chapters[-1].messages += messages
                for sender, fingerprint in messages:
                    self.stay.heard[sender].append(fingerprint)
            case journal.SawEviction(reason):
                self.stay.ended, self.stay.eviction = True, reason
            case journal.Leaving():
                self.stay.ended = True
            case journal.Sent(fingerprints):
                self.stay.sent += fingerprints
            case journal.Lease():
                self.stay.leases.append(entry)
            case journal.Done():
                self.done.append(entry)
            case journal.Failed(text):
                self.failures.append(text)
            case journal.Breach(text):
                require(False, f"{self.name}: {text}")


class Group:
    """Members have seats, each with an address that a restarted member keeps."""

    def __init__(
        self, folder: Path, driver: str, target: str, options: Mapping[str, Any], timeout_s: float
    ) -> None:
        self.timeout_s = timeout_s
        self.patience_s = PATIENCE_S
        self.everyone: list[Member] = []
        self._folder, self._driver, self._options = folder, driver, dict(options)
        self._ports, self._processes = Ports(), Processes()
        self._seats = [self._ports.reserve() for _ in range(SEATS)]
        self._target = target.replace("{peers}", ",".join(f"{HOST}:{port}" for port in self._seats))

    def start(self, seat: int, *, keys: Sequence[bytes] = (KEY,), timeout_s: float | None = None) -> Member:
        setup = journal.Setup(
            driver=self._driver,
            target=self._target,
            name=f"n{seat}",
            host=HOST,
            port=self._seats[seat],
            keys=tuple(keys),
            timeout_s=timeout_s or self.timeout_s,
            options=self._options,
            journal=str(self._folder / f"{len(self.everyone)}-n{seat}.journal"),
        )
        self.everyone.append(member := Member(setup, self._processes))
        member.order("join")
        return member

    def form(self, size: int, *, running: bool = True) -> list[Member]:
        members = [self.start(seat) for seat in range(size)]
        self.gather(*members, running=running)
        return members

    def gather(self, *members: Member, running: bool = True) -> None:
        """Waits until these alone share a view, and the driver knows that all of them are admitted."""
        while True:
            self.wait_view(*members)
            view = members[0].stay.view
            self.quiesce(*members)
            self.do(members[0], "stand", running, [member.incarnation.hex() for member in members])
            self.quiesce(*members)
            if all(member.stay.view == view for member in members):
                return

    def quiesce(self, *members: Member) -> None:
        """Waits until each of these has delivered all that each has sent, or the view changes."""
        view = members[0].stay.view
        for member in members:
            self.do(member, "send", [24])
        self.wait(
            lambda: (
                any(each.stay.view != view for each in members)
                or all(self._has_heard_all(each, members) for each in members)
            ),
            "every message to reach every member",
        )

    def do(self, member: Member, *words: object) -> float:
        """Has an order carried out, and returns how long it took there."""
        member.order(*words)
        self.wait(lambda: member.idle, f"{member.name} to {words[0]}")
        return member.done[-1].took_s

    def wait_view(self, *members: Member) -> None:
        def shared() -> bool:
            if not all(member.stays and member.stay.view for member in members):
                return False
            view = members[0].stay.chapters[-1].view
            alone = set(view.members) == {member.incarnation for member in members}
            return alone and all(member.stay.view == view for member in members)

        self.wait(shared, "a view of " + ", ".join(member.name for member in members))

    def wait_departure(self, gone: Incarnation, *watchers: Member) -> Departure | None:
        stays = [watcher.stay for watcher in watchers]
        self.wait(lambda: all(stay.departure_of(gone) for stay in stays), "the view that drops a member")
        return stays[0].departure_of(gone)

    def wait(self, condition: Callable[[], object], what: str, timeout_s: float | None = None) -> None:
        def read_and_test() -> object:
            self.read()
            return condition()

        wait_until(read_and_test, lambda: f"{what}\n{self.describe()}", timeout_s or self.patience_s)

    def read(self) -> None:
        for member in self.everyone:
            member.read()

    def describe(self) -> str:
        stays = [stay for member in self.everyone for stay in member.stays]
        names = {stay.incarnation: str(stay) for stay in stays}
        lines = [f"{member.name} failed: {text}" for member in self.everyone for text in member.failures]
        for stay in stays:
            lines.append(f"{stay} sent {len(stay.sent)}; evicted: {stay.eviction}")
            for chapter in stay.chapters:
                view = chapter.view
                left = {names.get(member): why.value for member, why in view.left.items()}
                members = [names.get(member) for member in view.members]
                lines.append(f"  view {view.number} {members} left {left}: {len(chapter.messages)} messages")
        return "\n".join(lines)

    def check(self) -> None:
        """Stops all members at one instant, and holds all that they saw to the rules."""
        self.read()
        for member in self.everyone:
            member.killed = True
        self._processes.close()
        self.read()
        try:
            rules.check([stay for member in self.everyone for stay in member.stays])
        except rules.ContractBroken as broken:
            broken.add_note(self.describe())
            raise

    def close(self) -> None:
        self._processes.close()
        self._ports.close()
        for member in self.everyone:
            member.close()

    @staticmethod
    def _has_heard_all(member: Member, senders: Sequence[Member]) -> bool:
        heard = member.stay.heard
        return all(heard.get(each.incarnation, [])[-1:] == each.stay.sent[-1:] for each in senders)
