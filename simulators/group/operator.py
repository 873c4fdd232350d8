"""What an operator asks of a node, under the same conditions as the Admin service sets."""

from contextlib import suppress

from sheepgroup.errors import Unavailable
from sheepgroup.group.participant import Request
from sheepgroup.group.status import Status, status_report_of
from simulators.group.host import Process


def ask(process: Process, request: Request) -> None:
    def submit(_: float) -> None:
        with suppress(Unavailable):
            process.node.request(request)

    process.world.note("%s is asked for %s", process.name, request)
    process.call(process.step, submit)


def format_cluster(process: Process) -> None:
    site = process.site
    if process.paused or process.status is not Status.UNFORMATTED:
        return
    process.world.note("the operator formats at %s", process.name)
    site.rivals_possible |= site.formatted
    site.formatted = True
    process.step(lambda _: process.node.order("operator", copies=process.world.random.randrange(3)))


def force_start(process: Process) -> bool:
    """Says whether the order was given."""
    if process.paused:
        return False
    report = status_report_of(process.node, leased=process.status is not Status.ISOLATED, trouble="")
    if report.status is Status.ISOLATED:
        process.port.give_up()
    summary = process.node.proposer and process.node.proposer.summary
    if report.status is not Status.WAITING or not summary or not summary.history:
        return False
    parent = summary.history.last.hash
    process.world.note("the operator forces a start at %s. %s", process.name, report.reason)
    process.site.history.forced_from.add(parent)
    process.step(lambda _: process.node.order("operator", parent=parent))
    return True
