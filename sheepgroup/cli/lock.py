"""`sheepgroup lock`"""

import asyncio

import click

from sheepgroup.cli.formatting import name_order
from sheepgroup.cli.options import Noun, Seconds, connect, json_option, node_address, node_option
from sheepgroup.cli.output import duration, say_json, say_prose, say_table, say_to_stderr
from sheepgroup.rpc.admin_pb2 import Lock
lazy from sheepgroup.cli.locked_command import LockedCommand


@click.group(cls=Noun)
def lock() -> None:
    """Run commands under cluster-wide locks."""


@lock.command()
@click.argument("name")
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option("--shared", is_flag=True, help="Share the lock with others that ask for it so.")
@click.option(
    "--wait", type=Seconds(), help="Give up after this long in line; 0 only tries. Default: no limit."
)
@node_option
def run(name: str, command: tuple[str, ...], shared: bool, wait: float | None) -> int:
    """Run COMMAND while holding the lock NAME, and exit with its status.

    The command gets the fencing token in SHEEPGROUP_LOCK_TOKEN. If the lock is lost, the command gets
    SIGTERM, and SIGKILL before anyone else is granted it; the status is then 1. Processes that the command
    leaves behind are killed before the lock is given back. If the node fails, the lock is kept through
    another member.
    """
    return asyncio.run(LockedCommand(command).run(node_address(), name, shared=shared, wait=wait))


@lock.command("list")
@node_option
@json_option
def list_locks(as_json: bool) -> None:
    """Show who holds each lock, and who waits for it, in order."""
    locks = sorted(connect().list_locks(), key=lambda each: name_order(each.name))
    if as_json:
        say_json(
            [
                {
                    "name": each.name,
                    "holders": [_claim_json(claim) for claim in each.holders],
                    "waiters": [_claim_json(claim) for claim in each.waiters],
                }
                for each in locks
            ]
        )
    elif locks:
        say_table(
            ("LOCK", "STATE", "MODE", "NODE", "TOKEN", "AGE", "PROCESS"),
            (
                (each.name, state, *_claim_cells(claim))
                for each in locks
                for state, claims in (("held", each.holders), ("waiting", each.waiters))
                for claim in claims
            ),
        )
    else:
        say_to_stderr("No lock is held or waited for.")


def _claim_json(claim: Lock.Claim) -> dict[str, object]:
    fields = {name: getattr(claim, name) for name in claim.DESCRIPTOR.fields_by_name}
    return fields | {"token_text": str(claim.token)}  # JavaScript rounds numbers above 2^53.


def _claim_cells(claim: Lock.Claim) -> tuple[object, ...]:
    process = f"{claim.process} ({claim.detail})" if claim.detail else claim.process
    return (
        "shared" if claim.shared else "exclusive",
        claim.node,
        claim.token or "",
        duration(claim.age_s),
        process,
    )


@lock.command("break")
@click.argument("name")
@node_option
@json_option
def break_lock(name: str, as_json: bool) -> None:
    """Take a lock from its holders.

    It returns once they have stopped, or their leases have ended. The next holder gets a greater token.
    """
    broken = connect().break_lock(name).broken
    if as_json:
        say_json({"name": name, "broken": [_claim_json(claim) for claim in broken]})
        return
    for claim in broken:
        say_prose(
            f"Took {name} from {claim.process or 'a client'}, through {claim.node}; token {claim.token}."
        )
