"""`sheepgroup epoch mend`"""

from pathlib import Path

import click

from sheepgroup.cli.compare_logs import Directory
from sheepgroup.cli.options import PATH, connect, node_address, node_option
from sheepgroup.cli.output import count, say_prose
from sheepgroup.disk.directory import STORE_FOLDER, read_identity
from sheepgroup.disk.mend import mend_log
from sheepgroup.disk.rebuild import rebuild_log
from sheepgroup.rpc.group_pb2 import STATUS_RUNNING
lazy from sheepgroup.client.group import user_at_host
lazy from sheepgroup.store.disk import marked_fence
lazy from sheepgroup.store.messages import forced_starts_in, term_in


@click.command()
@click.option("--dir", "folder", type=PATH, required=True, metavar="DIR", help="The damaged, stopped node.")
@click.option("--from-dir", type=PATH, metavar="DIR", help="Copy from this directory, and ask no node.")
@click.option(
    "--alone", is_flag=True, help="There is no other node: rebuild the log from what is left of it."
)
@click.option("--force", is_flag=True, help="Go on though later epochs, or other nodes, may be given up.")
@node_option
def mend(folder: Path, from_dir: Path | None, alone: bool, force: bool) -> None:
    """Replace a damaged epoch log with a healthy node's, or rebuild it.

    The damaged log is kept in a folder beside it.
    """
    if alone + bool(from_dir) + bool(node_address()) > 1:
        raise click.UsageError("Give only one of --alone, --from-dir and --node.")
    kept = _rebuild(folder, force) if alone else _copy(folder, from_dir, force)
    say_prose(
        f"Mended the log in {folder}; the node may be started."
        + (f" The damaged one is {kept}." if kept else "")
    )


def _copy(folder: Path, from_dir: Path | None, source_is_latest: bool) -> Path | None:
    if from_dir:
        source = Directory(from_dir)
        source.log.verify()
        records = [entry.raw for entry in source.log.entries(1, source.last_term)]
    else:
        client = connect()
        # Asked first: a log that is read afterwards has all that ran until then.
        source_is_latest |= client.info().status == STATUS_RUNNING
        records = [record for batch in client.copy_log() for record in batch.records]
    return mend_log(
        folder, records, source_is_latest=source_is_latest, store_term=term_in(_store_fence(folder))
    )


def _store_fence(folder: Path) -> int:
    return marked_fence(folder / STORE_FOLDER, read_identity(folder).id)


def _rebuild(folder: Path, force: bool) -> Path | None:
    # The store takes part in no term that it has seen, and may have seen more than the log still tells.
    fence = _store_fence(folder)
    done = rebuild_log(
        folder,
        user_at_host(),
        force=force,
        known_term=term_in(fence),
        known_forced_starts=forced_starts_in(fence),
    )
    say_prose(
        f"{count(done.lost_records, 'record')} could not be read. The log now ends in a forced start of "
        f"{done.last.members[0].name} alone, in epoch {done.last.epoch} of the cluster "
        f"{done.last.cluster_id}, which keeps {count(done.last.copies, 'copy', 'copies')} of each object."
    )
    return done.kept
