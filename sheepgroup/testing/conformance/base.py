"""The settings, fixtures and steps that the kit's test classes share."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, ClassVar

import pytest

from sheepgroup.testing.conformance.group import Group, Member


class Conformance:
    driver: ClassVar[str]
    """The driver's class, as `module:Class`."""
    options: ClassVar[Mapping[str, Any]] = {}
    timeout_s: ClassVar[float] = 2.0
    """For the tests that wait for a timeout."""
    long_timeout_s: ClassVar[float] = 20.0
    """For the tests in which no timeout should pass."""

    @pytest.fixture
    def group(self, target: str, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Group]:
        folder: Path = tmp_path_factory.mktemp("traces")
        with closing(Group(folder, self.driver, target, self.options, self.timeout_s)) as group:
            yield group

    @pytest.fixture
    def patient(self, group: Group) -> Group:
        group.timeout_s = self.long_timeout_s
        return group


def wait_lease(group: Group, member: Member) -> None:
    group.wait(lambda: member.history.leases, f"{member.name} to have a lease")


def flood(group: Group, *members: Member) -> None:
    for member in members:
        member.command("flood", 300, 0.002)
    wait_traffic(group, members[0], *members)


def wait_traffic(group: Group, listener: Member, *senders: Member) -> None:
    received = listener.history.received
    wanted = {sender.incarnation: len(received.get(sender.incarnation, ())) + 50 for sender in senders}
    group.wait(
        lambda: all(len(received.get(sender, ())) >= count for sender, count in wanted.items()),
        f"messages to flow to {listener.name}",
    )


def stop_flood(group: Group, *members: Member) -> None:
    for member in members:
        group.do(member, "stop_flood")
    group.quiesce(*members)
