"""A large cluster's cold start and its loss of many nodes at once, and what that costs one node."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import FrameType
from typing import Any
from unittest.mock import patch

from sheepgroup.disk import frames
from sheepgroup.driver import Event, Message
from sheepgroup.group import messages, records
from sheepgroup.group.log import LogWrite
from sheepgroup.group.records import Branch, Entry, Member, Record, Start
from simulators.group.checkers import require
from simulators.group.host import Process, Site
from simulators.group.model import ModelNetwork
from simulators.group.schedule import all_run, wait
from simulators.world import World

WAVES = 4


@dataclass
class Cost:
    """For the first node to start, which sees every view and makes every decision."""

    received_bytes: int = 0
    stored_bytes: int = 0
    lines: int = 0
    """Of the group layer's code that it ran: a measure of work that is the same on every machine."""


def cold_start_and_loss(world: World, size: int, lost: int) -> Cost:
    # All nodes decode the same immutable values, so sharing them saves time and gigabytes.
    with (
        patch.object(messages.MESSAGES, "decode", lru_cache(4 * size)(messages.MESSAGES.decode)),
        patch.object(records._RECORDS, "decode", lru_cache(8)(records._RECORDS.decode)),
    ):
        site = _stopped_cluster(world, size)
        first, cost = site.machines[0], Cost()
        first.start()
        assert first.process
        _meter(first.process, cost)
        for wave in range(WAVES):
            world.run(0.25)
            require(not first.directory.served[1:], "G2: the cluster started before all were gathered")
            for machine in site.machines[wave::WAVES]:
                machine.start()
        require(wait(site, lambda: all_run(site.machines)), "the cluster does not start")
        for machine in site.machines[-lost:]:
            machine.lose_power()
        require(wait(site, lambda: all_run(site.machines[:-lost])), "the survivors do not go on")
        require(len(first.directory.served) == 3, "the start and the loss took more than a record each")
    cost.stored_bytes = first.directory.file.size()
    return cost


def _stopped_cluster(world: World, size: int) -> Site:
    site = Site(world, ModelNetwork(world, stormy=False))
    machines = [site.add_machine() for _ in range(size)]
    members = (Member(m.directory.node_id, m.name, "", 1.0, f"{m.name}:7000", "") for m in machines)
    ordered = tuple(sorted(members, key=lambda member: member.id))
    entry = Entry.of(Record(1, 1, b"", (Branch(1, "crowd"),), 3, ordered, 0, Start.FORMAT, "", (), 1.0))
    frame = frames.encode_frame(LogWrite(1, [entry], served_term=1, lost_term=0))
    site.history.learn(entry.raw)
    for machine in machines:
        machine.directory.file.write(machine.directory.file.size(), frame)
        machine.directory.file.sync()
    for machine in machines:
        site.history.serving(machine.name, machine.directory, entry.raw)
    return site


def _meter(process: Process, cost: Cost) -> None:
    step, deliver = process.step, process.deliver

    def count_lines(frame: FrameType, event: str, _: object) -> Any:
        cost.lines += event == "line"
        return count_lines if frame.f_globals["__name__"].startswith("sheepgroup.group.") else None

    def metered_step(call: Callable[..., object] | None = None, *arguments: Any) -> None:
        outer = sys.gettrace()
        sys.settrace(count_lines)
        try:
            step(call, *arguments)
        finally:
            sys.settrace(outer)

    def deliver_singly(events: Sequence[Event]) -> None:
        """The worst case: a batch would hide work that is done once for each delivery."""
        for event in events:
            cost.received_bytes += len(event.payload) if isinstance(event, Message) else 0
            deliver([event])

    vars(process).update(step=metered_step, deliver=deliver_singly)
