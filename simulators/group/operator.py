"""What an operator asks of a node, under the same conditions as the Admin service sets."""

from contextlib import suppress

from sheepgroup.errors import Unavailable
from sheepgroup.group.outlook import Status, outlook_of
from sheepgroup.group.stay import Request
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
    process.step(lambda _: process.node.order("operator"))


def force_start(process: Process) -> bool:
    """Says whether the order was given."""
    if process.paused:
        return False
    outlook = outlook_of(process.node, leased=process.status is not Status.ISOLATED, trouble="")
    if outlook.status is Status.ISOLATED:
        process.port.give_up()
    census = process.node.initiative and process.node.initiative.census
    if outlook.status is not Status.WAITING or not census or not census.history:
        return False
    parent = census.history.last.hash
    process.world.note("the operator forces a start at %s. %s", process.name, outlook.reason)
    process.site.history.forced_from.add(parent)
    process.step(lambda _: process.node.order("operator", parent=parent))
    return True
