"""`sheepgroup node`"""

from pathlib import Path

import click

from sheepgroup.cli.formatting import by_name, left_lately, name_order, node_json, status_word
from sheepgroup.cli.options import PATH, Noun, connect, json_option, node_option
from sheepgroup.cli.output import listed, say_json, say_prose, say_table, say_to_stderr, size
from sheepgroup.rpc.admin_pb2 import ClusterInfo, Links
from sheepgroup.rpc.group_pb2 import Node
lazy from sheepgroup.client.node_info import ask_each
lazy from sheepgroup.client.runner import run
lazy from sheepgroup.disk.directory import reset_node


@click.group(cls=Noun, elsewhere={"remove": "sheepgroup.cli.removal:remove"})
def node() -> None:
    """List, change and retire nodes."""


@node.command("list")
@node_option
@json_option
def list_nodes(as_json: bool) -> None:
    """Show each node's state, zone, version and disk use."""
    client = connect()
    found = client.info()
    known = (
        *found.last.members,
        *(a.node for a in found.missing),
        *found.strangers,
        *found.present,
        found.node,
    )
    nodes = by_name({each.id: each for each in known}.values())
    answers = run(ask_each([each for each in nodes if each.id != found.node.id], client.credentials))
    answers[found.node.id] = found
    states = {id_: status_word(answer.status) for id_, answer in answers.items()}
    if status_word(found.status) == "waiting":
        states |= {a.node.id: "missing" for a in found.missing if states.get(a.node.id) != "running"}
    states |= {each.id: "stranger" for each in found.strangers}
    names = {each.name for each in nodes}
    absent, draining = client.absent_nodes(), set(found.last.draining)
    replaced = [a.node for a in absent if a.node.name in names and a.node.id not in states]
    states |= {each.id: "replaced" for each in replaced}
    aside = {mark.id for mark in found.last.set_aside}
    states |= dict.fromkeys(aside, "set-aside")
    away = [a.node for a in absent if a.node.id in draining | aside]
    nodes = by_name({each.id: each for each in (*away, *nodes, *replaced)}.values())
    rows = [(each, states.get(each.id, "unreachable"), answers.get(each.id)) for each in nodes]
    if as_json:
        say_json([_row_json(*row) | {"draining": row[0].id in draining} for row in rows])
    else:
        # Ids are long, and needed only to tell namesakes apart.
        columns = ("NAME", "STATE", "ADDRESS", "ZONE", "WEIGHT", "VERSION", "USED", "FREE", "ID")
        shown = slice(None if len({each.name for each in nodes}) < len(nodes) else -1)
        say_table(columns[shown], (_row_cells(*row)[shown] for row in rows))
        if emptying := listed(each.name for each in nodes if each.id in draining):
            say_to_stderr(f"Being emptied, to be removed: {emptying}.")
        if left := left_lately(client, found):
            say_to_stderr(f"Left lately, and not back: {left}.")


def _disk_use(answer: ClusterInfo | None) -> tuple[int, int] | None:
    storage = answer.storage if answer else None
    if storage and (storage.used_bytes or storage.free_bytes):
        return storage.used_bytes, storage.free_bytes
    return None


def _row_json(each: Node, state: str, answer: ClusterInfo | None) -> dict[str, object]:
    used, free = _disk_use(answer) or (None, None)
    version = answer.version if answer else None
    return node_json(each) | {"state": state, "version": version, "used_bytes": used, "free_bytes": free}


def _row_cells(each: Node, state: str, answer: ClusterInfo | None) -> list[str]:
    disk = map(size, use) if (use := _disk_use(answer)) else ("", "")
    return [
        each.name,
        state,
        each.address,
        each.zone,
        f"{each.weight:g}",
        answer.version if answer else "",
        *disk,
        each.id,
    ]


@node.command()
@node_option
@json_option
def links(as_json: bool) -> None:
    """Show this node's network links to its peers (knet).

    MTU is the IP packet size in use towards the peer, and MTU-IN that from it. The active link carries the
    traffic.
    """
    found = sorted(connect().links(), key=lambda link: (name_order(link.peer), link.link))
    if as_json:
        say_json([{name: getattr(link, name) for name in link.DESCRIPTOR.fields_by_name} for link in found])
    elif found:
        say_table(
            ("PEER", "LINK", "ADDRESS", "STATE", "LATENCY", "LOSS", "MTU", "MTU-IN", "LAST-ERROR"),
            map(_link_cells, found),
        )
    else:
        say_to_stderr("This node has no links: it has no peers, or its driver is not knet.")


def _link_cells(link: Links.Link) -> list[object]:
    if not link.up:
        return [link.peer, link.link, link.address, "down", "", "", "", "", link.last_error]
    measures = f"{link.latency_s * 1000:.2f}ms", f"{link.loss:.0%}", link.mtu or "", link.mtu_in or ""
    return [link.peer, link.link, link.address, "active" if link.active else "up", *measures, link.last_error]


@node.command("can-stop")
@click.argument("name")
@node_option
@json_option
def can_stop(name: str, as_json: bool) -> int:
    """Exit 0 only if all data stays available while this member is stopped.

    It reserves nothing, so stop one node at a time.
    """
    reply = connect().can_stop(name)
    if as_json:
        asked = node_json(reply.node) if reply.HasField("node") else None
        say_json({"node": asked, "can_stop": reply.can_stop, "reason": reply.reason})
    else:
        say_prose(reply.reason, *(("YES:", "green") if reply.can_stop else ("NO:", "red")))
    return 0 if reply.can_stop else 1


@node.command("set")
@click.argument("name")
@click.option("--zone", help="Nodes that fail together share a zone. '' is a zone of its own.")
@click.option("--weight", type=float, help="Its share of the data, relative to the others; 0 empties it.")
@node_option
@json_option
def set_placement(name: str, zone: str | None, weight: float | None, as_json: bool) -> None:
    """Change the zone or weight of a live node. Data moves to match.

    Any --weight cancels a removal that is under way.
    """
    if not name or (zone is None and weight is None):
        raise click.UsageError("Name a node, and give --zone, --weight or both.")
    epoch = connect().set_placement(name, zone=zone, weight=weight)
    changed = next(member for member in epoch.members if name in (member.name, member.id))
    if as_json:
        say_json({"epoch": epoch.epoch, "node": node_json(changed)})
    else:
        place = f"in zone {changed.zone}" if changed.zone else "in a zone of its own"
        say_prose(f"In epoch {epoch.epoch}, {changed.name} has weight {changed.weight:g} {place}.")


@node.command()
@click.option("--dir", "folder", type=PATH, required=True, metavar="DIR", help="A stopped node's directory.")
@json_option
def reset(folder: Path, as_json: bool) -> None:
    """Make a stopped node's directory that of a new, empty node.

    Nothing is deleted: the old contents move to a folder inside it.
    """
    aside = reset_node(folder)
    if as_json:
        say_json({"kept_in": str(aside) if aside else None})
    elif aside:
        say_prose(f"{folder} is blank, and joins as a new node when it is next started.")
        say_prose(
            f"Its old contents are in {aside}. Move them back to undo this, or delete them to free space."
        )
    else:
        say_prose(f"{folder} is blank already.")
