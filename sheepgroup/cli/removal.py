"""`sheepgroup node remove`"""

import sys

import click

from sheepgroup.cli import output
from sheepgroup.cli.options import connect, json_option, node_option
from sheepgroup.cli.progress import progress_bar
from sheepgroup.errors import WrongState
from sheepgroup.rpc.admin_pb2 import Retirement


@click.command()
@click.argument("name")
@click.option("--force", is_flag=True, help="Give up whatever cannot be moved off the node.")
@click.option("--dry-run", is_flag=True, help="Only show what would be lost if it were given up now.")
@json_option
@node_option
def remove(name: str, force: bool, dry_run: bool, as_json: bool) -> None:
    """Take a node out for good, by name or id.

    A member is emptied first, and then stopped. That goes on if the command is interrupted: run it again to
    follow it, or give the node a weight with `node set` to cancel it. For any other node this shows what
    would be lost, and changes nothing without --force.
    """
    last = _follow(name, force=force, dry_run=dry_run)
    node, removed = last.node, last.stage == Retirement.STAGE_REMOVED
    if as_json:
        output.say_json(
            {
                "node": {"name": node.name, "id": node.id, "address": node.address},
                "removed": removed,
                "lost_shards": last.lost_shards if last.HasField("lost_shards") else None,
                "reason": last.reason,
            }
        )
    else:
        output.say(last.reason)
        if removed:
            output.say(f"{node.name} is removed, in epoch {last.epoch.epoch}.")
    if not (removed or dry_run):
        raise WrongState(f"Nothing was changed. To give {node.name} up for good, add --force.")


def _follow(name: str, *, force: bool, dry_run: bool) -> Retirement:
    told: set[str] = set()
    most = 0
    with (
        connect().retire_node(name, force=force, dry_run=dry_run) as steps,
        progress_bar(f"Emptying {name}", in_bytes=False) as update,
    ):
        for step in steps:
            if step.stage == Retirement.STAGE_DRAINING:
                most = max(most, step.held_shards)
                update(most - step.held_shards if step.HasField("held_shards") else 0, most, step.reason)
                if step.reason and step.reason not in told and not sys.stderr.isatty():
                    told.add(step.reason)
                    output.say_to_stderr(f"Emptying {step.node.name}. {step.reason}")
    return step
