"""`sheepgroup cluster`"""

import os
import time
from typing import Any

import click

from sheepgroup.cli import storage
from sheepgroup.cli.formatting import (
    health_json,
    health_word,
    left_lately,
    name_order,
    names,
    node_json,
    nodes_json,
    status_word,
)
from sheepgroup.cli.options import Noun, Seconds, connect, json_option, node_option
from sheepgroup.cli.output import count, duration, iso_time, say, say_fields, say_json, say_prose
from sheepgroup.cli.progress import progress_bar
from sheepgroup.errors import Unavailable
from sheepgroup.limits import MAX_COPIES
from sheepgroup.rpc.admin_pb2 import (
    HEALTH_OK,
    HEALTH_UNAVAILABLE,
    Absentee,
    ClusterHealth,
    ClusterInfo,
    Recovery,
)
from sheepgroup.rpc.group_pb2 import Forecast
from sheepgroup.rpc.keys import key_path
lazy from sheepgroup.client import Client

_COLORS = {"ok": "green", "degraded": "yellow", "unavailable": "red"}
_HEALTH_MEANS = {
    "ok": "Every object can be read and written, and has all its copies.",
    "degraded": "All data is served, but something needs attention.",
    "unavailable": "Some data cannot be read or written, or this node cannot know.",
}
_SAID_BY_THE_STATUS = ("not-running", "changing")
_FORECASTS = {
    Forecast.OUTCOME_ALL_AVAILABLE: ("available", "All data would be available.", "green"),
    Forecast.OUTCOME_SOME_UNAVAILABLE: ("unavailable", "Some data would be unavailable.", "red"),
    Forecast.OUTCOME_UNKNOWN: ("unknown", "It is unknown whether data would be unavailable.", "yellow"),
}
_INFO_TIMEOUT_S = 5


@click.group(cls=Noun, elsewhere={"check": "sheepgroup.cli.storage:check"})
def cluster() -> None:
    """See, start and stop the cluster as a whole."""


@cluster.command()
@node_option
@json_option
def info(as_json: bool) -> None:
    """Say whether the cluster runs, how its data is, and what to do.

    It exits 0 whenever the node answers; `cluster wait` and `cluster health` are the tests.
    """
    client = connect(_INFO_TIMEOUT_S)
    found = _settled_info(client)
    figures = storage.store_stats(client, found)
    if as_json:
        say_json(_info_json(found) | {"storage": figures})
    else:
        _say_info(found, left_lately(client, found), figures)


@cluster.command()
@node_option
@json_option
def health(as_json: bool) -> int:
    """Say how the data is; exit 0 only if all is served, with all its copies, and no node is sick."""
    found = connect().health(confirm=True)
    if as_json:
        say_json(health_json(found) | {"recovered": found.recovered})
    else:
        word = health_word(found)
        say_prose(_HEALTH_MEANS.get(word, ""), f"{word.upper()}:", _COLORS.get(word))
        _say_troubles(found)
    return 0 if found.health == HEALTH_OK else 1


def _settled_info(client: Client) -> ClusterInfo:
    """Just after a change of members the reports are not in. `health` waits for them, and `info` does not."""
    if (found := client.info()).health.health != HEALTH_UNAVAILABLE:
        return found
    client.health()
    return client.info()


def _say_troubles(found: ClusterHealth, leave_out: tuple[str, ...] = ()) -> None:
    for trouble in found.troubles:
        if trouble.code not in leave_out:
            color = "red" if trouble.health == HEALTH_UNAVAILABLE else "yellow"
            say_prose(f"{trouble.text} [{trouble.code}]", "Trouble:", color)


def _absentees(found: ClusterInfo) -> list[Absentee]:
    return sorted(found.missing, key=lambda absentee: name_order(absentee.node.name))


def _info_json(found: ClusterInfo) -> dict[str, object]:
    return {
        "status": status_word(found.status),
        **health_json(found.health),
        "reason": found.reason,
        "next_steps": list(found.next_steps),
        "notices": list(found.notices),
        "since": iso_time(found.since_ms),
        "epoch": found.last.epoch,
        "term": found.last.term,
        "cluster_id": found.last.cluster_id,
        "copies": found.last.copies,
        "members": nodes_json(found.last.members),
        "present": nodes_json(found.present),
        "missing": [node_json(absentee.node) | {"why": absentee.why} for absentee in _absentees(found)],
        "strangers": nodes_json(found.strangers),
        "node": node_json(found.node),
        "version": found.version,
        "driver": found.driver,
    }


def _say_info(found: ClusterInfo, away: str, figures: dict[str, Any] | None) -> None:
    status, word, last = status_word(found.status), health_word(found.health), found.last
    color = "yellow" if status in ("unformatted", "changing", "shutdown") else _COLORS.get(word)
    say_prose(f"Health is {word}. {found.reason}", f"{status.upper()}:", color)
    for step in found.next_steps:
        say_prose(step, "Next:", "cyan")
    _say_troubles(found.health, () if status == "running" else _SAID_BY_THE_STATUS)
    _say_notices(found)
    say()
    say_fields(
        [
            ("Since", f"{iso_time(found.since_ms)}, {duration(time.time() - found.since_ms / 1000)} ago"),
            ("Epoch", f"{last.epoch}, term {last.term}: {last.cause}" if last.term else ""),
            ("Members", names(last.members)),
            ("Present", names(found.present)),
            ("Left", away),
            *(("Missing", f"{absentee.node.name} {absentee.why}") for absentee in _absentees(found)),
            ("Strangers", names(found.strangers)),
            *(
                (label.capitalize(), text)
                for label, text in (storage.describe_stats(figures) if figures else ())
            ),
            ("Cluster", f"{last.cluster_id}, {count(last.copies, 'copy', 'copies')}" if last.term else ""),
            ("Asked", f"{found.node.name} at {found.node.address}, version {found.version}"),
            ("Driver", found.driver),
        ]
    )


def _say_notices(found: ClusterInfo) -> None:
    for notice in found.notices:
        say_prose(notice, "Notice:", "yellow")


@cluster.command("format")
@click.option(
    "--copies",
    type=click.IntRange(1, MAX_COPIES),
    metavar="N",
    help="Copies of each object; fixed from now on. Default: 3, or one a zone if there are fewer.",
)
@node_option
@json_option
def format_cluster(copies: int | None, as_json: bool) -> None:
    """Make a new cluster of the nodes that are gathered.

    It erases nothing, and refuses if there is a cluster already.
    """
    client = connect()
    first = client.format(copies or 0)
    found = _settled_info(client) if as_json else client.info()
    if as_json:
        say_json(_info_json(found))
        return
    say_prose(
        f"Formatted: epoch {first.epoch} has {names(first.members)}, "
        f"and keeps {count(first.copies, 'copy', 'copies')} of each object."
    )
    _say_notices(found)


@cluster.command()
@click.option("--timeout", type=Seconds(), default=60, help="When to give up. Default: 60.")
@click.option("--recovered", is_flag=True, help="Wait also until every object has all its copies.")
@node_option
@json_option
def wait(timeout: float, recovered: bool, as_json: bool) -> None:
    """Wait until the node serves; exit 1 if it does not in time.

    The node need not be up yet.
    """
    started = time.monotonic()

    def left_s() -> float:
        return max(0, timeout - round(time.monotonic() - started, 1))

    # The first `serve` makes the key, and may have been started only a moment ago.
    while "SHEEPGROUP_CERT_DIR" not in os.environ and not os.path.exists(key_path()) and left_s():
        time.sleep(0.05)
    patience_s = left_s()  # Before the client is imported, which may take a while.
    client = connect()
    found = client.wait(patience_s)
    if recovered:
        _wait_recovered(client, left_s())
    if as_json:
        say_json(_info_json(_settled_info(client)))
    else:
        say_prose(found.reason)


def _wait_recovered(client: Client, timeout_s: float) -> None:
    with progress_bar("Recovering", in_bytes=False) as update:

        def show(found: ClusterHealth) -> None:
            shards = found.shards
            left = shards.peering + shards.unavailable + shards.recovering + shards.deferred
            update(shards.total - left, shards.total, found.troubles[0].code)

        client.wait_recovered(timeout_s, show)


@cluster.command()
@node_option
@json_option
def shutdown(as_json: bool) -> None:
    """Stop all nodes together, with no new epoch."""
    stopped = connect().shutdown().stopped
    if as_json:
        say_json({"stopped": nodes_json(stopped)})
    else:
        say_prose(f"Told {names(stopped)} to stop. To start again, start the nodes in any order.")


@cluster.command()
@click.option("--force", is_flag=True, help="Make the start, and give the missing nodes up.")
@node_option
@json_option
def recover(force: bool, as_json: bool) -> None:
    """Start a waiting cluster without its missing nodes.

    Without --force it changes nothing, and shows what would be given up.
    """
    client = connect()
    try:
        recovery = client.recover(force=force)
    except Unavailable as error:
        hint = " Look at `sheepgroup cluster info` before you try again." if force else ""
        raise Unavailable(f"{error}{hint}") from None
    if as_json:
        say_json(
            {
                "forced": force,
                "from_epoch": recovery.last.epoch,
                "epoch": recovery.started.epoch if force else None,
                "kept": nodes_json(recovery.kept),
                "left_out": nodes_json(recovery.left_out),
                "later_epoch": recovery.later_epoch or None,
                "running": nodes_json(recovery.running),
                "data": _verdict(recovery.forecast)[0],
                "unavailable_shards": recovery.forecast.unavailable_shards
                if recovery.forecast.shards
                else None,
                "data_reason": recovery.forecast.reason,
            }
        )
    elif force:
        _say_forced(recovery)
    else:
        _say_dry_run(recovery)
        _say_notices(client.info())


def _verdict(forecast: Forecast) -> tuple[str, str, str]:
    return _FORECASTS.get(forecast.outcome, _FORECASTS[Forecast.OUTCOME_UNKNOWN])


def _say_dry_run(recovery: Recovery) -> None:
    epoch, left_out = recovery.last.epoch, names(recovery.left_out)
    say_prose(
        f"Nothing was changed. A forced start would go on from epoch {epoch} with {names(recovery.kept)}."
    )
    forecast = recovery.forecast
    _, verdict, color = _verdict(forecast)
    if forecast.unavailable_shards:
        verdict = f"{forecast.unavailable_shards} of {forecast.shards} shards would be unavailable."
    say_prose(f"{verdict} {forecast.reason}".strip(), "Data:", color)
    leaving = f"It would leave out {left_out}. " if left_out else ""
    if recovery.later_epoch:
        leaving += f"The driver remembers that the cluster ran on, up to epoch {recovery.later_epoch}. "
    say_prose(f"{leaving}Whatever was done after epoch {epoch} would be given up.", "Risk:", "yellow")
    say_prose(
        "The nodes that are left out, or left earlier, would count as heard: a replica that crashed "
        "would serve its objects "
        "without comparing them with theirs. If its disk was rolled back to a snapshot, its old values would "
        "replace the newer ones.",
        "Risk:",
        "yellow",
    )
    if running := names(recovery.running):
        say_prose(
            f"The cluster is running now on {running}, and a forced start would split it in two. "
            "Do not force: mend the path between the nodes, or their --driver.",
            "Next:",
            "red",
        )
        return
    say_prose(
        f"Make sure that {left_out or 'the rest of the cluster'} cannot be running out of sight, "
        "then run `sheepgroup cluster recover --force`.",
        "Next:",
        "cyan",
    )


def _say_forced(recovery: Recovery) -> None:
    without = f", without {names(recovery.left_out)}" if recovery.left_out else ""
    say_prose(f"Forced a start: epoch {recovery.started.epoch} runs with {names(recovery.kept)}{without}.")
    if recovery.left_out:
        say_prose(
            "`sheepgroup cluster health` shows whether objects are unavailable. A node that was left out may "
            "still be started; `sheepgroup node remove NAME` declares it lost for good.",
            "Next:",
            "cyan",
        )
