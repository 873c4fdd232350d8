"""The tests for a driver that rests on a server: it hangs, and it dies, while messages flow."""

import time
from typing import ClassVar, Protocol

from sheepgroup.testing.conformance.base import Conformance, flood, stop_flood, wait_lease
from sheepgroup.testing.conformance.group import Group, Member
from sheepgroup.testing.conformance.rules import CLOCK_SLACK_S, require

SHORT_PAUSE_S = 0.3


class Server(Protocol):
    """Each method returns once it has taken effect. For an ensemble, it acts on all its servers."""

    def pause(self) -> object:
        """Connections stay open, and nothing is answered."""

    def resume(self) -> object: ...

    def kill(self) -> object: ...

    def start(self) -> object:
        """Starts it again at the same address, with whatever it had stored."""


class ServerConformance(Conformance):
    """Subclass this as you do `DriverConformance`, and add a fixture `server`: the one that `target` names.

    A test leaves the server running even if it fails, so the tests of one class may share it.
    """

    survives_restarts: ClassVar[bool] = False
    """Whether a group must outlive a restart of the server within the timeout. If not, it may form anew."""

    def test_a_short_pause_of_the_server_changes_no_view(self, patient: Group, server: Server) -> None:
        members = _busy_group(patient)
        view = members[0].history.view
        server.pause()
        try:
            _wait_past(patient, time.monotonic() + SHORT_PAUSE_S)
        finally:
            server.resume()
        stop_flood(patient, *members)
        require(all(member.history.view == view for member in members), "A short pause changed the view.")
        patient.check()

    def test_a_long_pause_of_the_server_ends_every_lease(self, group: Group, server: Server) -> None:
        members = _busy_group(group)
        longest_s = max(member.history.leases[-1].longest_s for member in members)
        server.pause()
        try:
            paused_at = time.monotonic()
            _wait_past(group, paused_at + 1.25 * longest_s)
            for member in members:
                group.do(member, "stop_flood")
            for history in (history for member in members for history in member.histories):
                require(
                    all(each.until <= paused_at + each.longest_s + CLOCK_SLACK_S for each in history.leases),
                    f"The lease of {history} was renewed while the server was paused.",
                )
        finally:
            server.resume()
        _recover(group, *members)
        group.check()

    def test_the_group_comes_back_after_a_restart_of_the_server(self, patient: Group, server: Server) -> None:
        members = _busy_group(patient)
        view = members[0].history.view
        server.kill()
        try:
            for member in members:
                patient.do(member, "stop_flood")
                patient.do(member, "send", [100])
        finally:
            server.start()
        _recover(patient, *members)
        if self.survives_restarts:
            require(all(member.history.view == view for member in members), "A restart changed the view.")
        patient.check()


def _busy_group(group: Group) -> list[Member]:
    members = group.form(3)
    for member in members:
        wait_lease(group, member)
    flood(group, *members)
    return members


def _wait_past(group: Group, moment: float) -> None:
    group.wait(lambda: time.monotonic() > moment, "the pause to end")


def _recover(group: Group, *members: Member) -> None:
    """Waits until all are in one group, in which messages flow and leases are renewed."""
    back_at = time.monotonic()
    group.gather(*members)

    def has_lease(member: Member) -> bool:
        return any(lease.at > back_at for lease in member.history.leases[-1:])

    group.wait(lambda: all(map(has_lease, members)), "every member to have a lease again")
