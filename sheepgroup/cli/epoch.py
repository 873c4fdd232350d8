"""`sheepgroup epoch`"""

import functools
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import click

from sheepgroup.cli.compare_logs import Directory, compare_logs
from sheepgroup.cli.formatting import AnyNode, by_name, names
from sheepgroup.cli.history import Epoch, NodeHistory, RecordSource, is_restart
from sheepgroup.cli.options import PATH, Moment, Noun, connect, json_option, node_address, node_option
from sheepgroup.cli.output import (
    iso_time,
    on_terminal,
    say,
    say_fields,
    say_json,
    say_json_list,
    say_table,
    say_to_stderr,
)
from sheepgroup.cli.verify import verify_directories, verify_node
from sheepgroup.errors import SheepgroupError, Unavailable
lazy from sheepgroup.cli.epoch_diff import Difference
lazy from sheepgroup.cli.report import Chart, render

_SHOWN_ON_A_TERMINAL = 20
_NUMBER = click.IntRange(min=1)


@click.group(cls=Noun, elsewhere={"mend": "sheepgroup.cli.mend:mend"})
def epoch() -> None:
    """Read the cluster's history, from a node or from directories."""


def _from_node_or_directories(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the command `folders`, from `--dir A --dir B` or from `--dir A B`, as a shell pattern expands."""

    @click.argument("more_folders", nargs=-1, type=PATH, metavar="")
    @click.option(
        "--dir",
        "folders",
        type=PATH,
        multiple=True,
        metavar="DIR...",
        help="Read nodes' directories, without changing them, and ask no node.",
    )
    @node_option
    @functools.wraps(command)
    def with_folders(folders: tuple[Path, ...], more_folders: tuple[Path, ...], **options: Any) -> Any:
        if more_folders and not folders:
            raise click.UsageError(f"Got an extra argument, {more_folders[0]}; a directory needs --dir.")
        if folders and node_address():
            raise click.UsageError("Give --dir or --node, not both.")
        return command(folders=list(dict.fromkeys(folders + more_folders)), **options)

    return with_folders


def _open(folders: list[Path]) -> RecordSource:
    if not folders:
        return NodeHistory(connect())
    found = compare_logs([Directory(folder) for folder in folders])
    newest = found.branches[0].newest
    for fork in found.forks():
        say_to_stderr(f"{fork} This is the history in {newest.folder}.")
    if newest.log.last_term > newest.last_term:
        proposed = newest.log.entry(newest.log.last_term).record.epoch
        say_to_stderr(f"{newest.folder} also holds a record of epoch {proposed}, which it has not served.")
    return newest


@epoch.command("list")
@click.option("--member", metavar="NAME", help="Only epochs in which this node came, went or changed.")
@click.option("--since", type=Moment(), help="A time such as 2027-01-02T09:00Z, or an age such as 2h.")
@click.option("--until", type=Moment(), help="As --since.")
@click.option("--last", type=_NUMBER, metavar="N", help="Only the latest N. On a terminal, 20 by default.")
@click.option("--all", "show_all", is_flag=True, help="Every epoch, on a terminal too.")
@_from_node_or_directories
@json_option
def list_epochs(
    folders: list[Path],
    member: str | None,
    since: int | None,
    until: int | None,
    last: int | None,
    show_all: bool,
    as_json: bool,
) -> None:
    """List the epochs and their causes, oldest first."""

    def wanted(candidate: Epoch) -> bool:
        return (since, until, member) == (None, None, None) or any(
            (since is None or since <= record.time_ms)
            and (until is None or record.time_ms // 1000 <= until // 1000)
            and (member is None or any(member in (change.name, change.id) for change in record.changes))
            for record in candidate.records
        )

    history = _open(folders)
    most = last or (_SHOWN_ON_A_TERMINAL if on_terminal() and not (show_all or as_json) else None)
    epochs: Iterable[Epoch] = filter(wanted, history.oldest_first())
    if most:
        latest = list(islice(filter(wanted, history.newest_first()), min(most, history.last_term) + 1))
        epochs = reversed(latest[:most])
        if len(latest) > most and not last:
            say(f"The latest {most}; --all shows the earlier ones too.")
    if as_json:
        say_json_list(each.as_json() for each in epochs)
    elif rows := [
        (e.number, iso_time(e.first.time_ms), names(e.members, most=5), e.summary()) for e in epochs
    ]:
        say_table(("EPOCH", "TIME", "MEMBERS", "CAUSE"), rows)
    else:
        say_to_stderr("No epoch matches." if history.last_term else "This node has served no epoch yet.")


@epoch.command()
@click.argument("number", type=_NUMBER, metavar="N")
@_from_node_or_directories
@json_option
def show(number: int, folders: list[Path], as_json: bool) -> None:
    """Show one epoch: its members, who came and went, and its restarts."""
    shown = _open(folders).epoch(number)
    if as_json:
        say_json(shown.as_json())
        return
    first = shown.first
    say_fields(
        [
            ("Epoch", f"{number}, term {first.term}"),
            ("Time", iso_time(first.time_ms)),
            ("Cause", first.cause),
            *(
                ("Restart" if is_restart(r) else "Then", f"{iso_time(r.time_ms)}, term {r.term}: {r.cause}")
                for r in shown.records[1:]
            ),
        ]
    )
    say()
    members: list[AnyNode] = list(shown.members)
    say_table(
        ("MEMBER", "ADDRESS", "ZONE", "WEIGHT", "ID"),
        ((m.name, m.address, m.zone, f"{m.weight:g}", m.id) for m in by_name(members)),
    )
    if changes := [(r.term, c.name, c.kind, c.detail) for r in shown.records for c in r.changes]:
        say()
        say_table(("TERM", "NODE", "CHANGE", "DETAIL"), changes)


@epoch.command()
@click.argument("a", type=_NUMBER)
@click.argument("b", type=_NUMBER)
@_from_node_or_directories
@json_option
def diff(a: int, b: int, folders: list[Path], as_json: bool) -> None:
    """Compare two epochs, and say what share of the data moves."""
    history = _open(folders)
    difference = Difference(history.epoch(a).records[-1], history.epoch(b).records[-1])
    if as_json:
        say_json(difference.as_json())
    else:
        difference.say()


@epoch.command()
@click.option("--from", "first", type=_NUMBER, metavar="N", help="Begin with this epoch, and skip none.")
@click.option("--restarts", is_flag=True, help="Print an epoch again each time that it restarts.")
@_from_node_or_directories
@json_option
def watch(first: int | None, restarts: bool, folders: list[Path], as_json: bool) -> None:
    """Print the current epoch, and then each new one, a line each."""
    history = _open(folders)
    current = history.last_number()
    first = first or current
    latest = Epoch([])

    def tell(cause: str, time_ms: int) -> None:
        if as_json:
            say_json(latest.as_json())
        else:
            say(f"{iso_time(time_ms)}  epoch {latest.number}  [{names(latest.members)}]  {cause}")

    try:
        for latest in history.oldest_first(history.first_term_of(first)):
            tell(latest.summary(), latest.first.time_ms)
        for record in history.follow():
            if record.epoch >= first:
                is_new = not latest.records or record.epoch > latest.number
                latest = Epoch([record] if is_new else [*latest.records, record])
                if is_new or restarts:
                    tell(record.cause, record.time_ms)
    except Unavailable as error:
        resume = latest.number + 1 if latest.records else max(first, 1)
        raise Unavailable(f"{error} To go on with no gap, use --from {resume}.") from None


@epoch.command()
@_from_node_or_directories
@json_option
def verify(folders: list[Path], as_json: bool) -> int:
    """Check logs for damage and forks, and say who must come back.

    It exits 1 on damage or a fork. Missing nodes are no failure.
    """
    verdict = verify_directories(folders) if folders else verify_node(connect())
    if as_json:
        say_json(verdict.as_json())
    else:
        verdict.say()
    return 1 if verdict.problems else 0


@epoch.command()
@click.argument("file", type=PATH)
@click.option(
    "--last", type=_NUMBER, default=300, metavar="N", help="How many records to draw. Default: 300."
)
@_from_node_or_directories
def report(file: Path, last: int, folders: list[Path]) -> None:
    """Draw the history as one self-contained HTML page."""
    if folders:
        found = compare_logs([Directory(folder) for folder in folders])
        charts = [
            Chart.of(branch.newest, last, branch.names, found.fork_term(branch)) for branch in found.branches
        ]
        forks = found.forks()
    else:
        client = connect()
        charts, forks = [Chart.of(NodeHistory(client), last, client.info().node.name, None)], []
    if not charts[0].records:
        raise SheepgroupError("There is nothing to draw: no epoch has been served yet.")
    page = render(charts, forks).encode()
    if str(file) == "-":
        click.echo(page, nl=False)
    else:
        file.write_bytes(page)
        say(f"Wrote {file}.")
