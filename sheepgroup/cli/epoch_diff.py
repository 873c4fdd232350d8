"""`sheepgroup epoch diff`: how two epochs' members differ, and how much data that moves."""

from dataclasses import dataclass

from sheepgroup.cli.formatting import AnyNode, by_name, node_json, nodes_json
from sheepgroup.cli.history import Activation
from sheepgroup.cli.output import say
from sheepgroup.rpc import group_pb2
from sheepgroup.store.placement import moved_share

_COMPARED = ("name", "zone", "weight", "address")


@dataclass(frozen=True)
class Difference:
    before: Activation
    after: Activation

    def left(self) -> list[AnyNode]:
        return _only_in(self.before, self.after)

    def joined(self) -> list[AnyNode]:
        return _only_in(self.after, self.before)

    def changed(self) -> list[tuple[AnyNode, AnyNode]]:
        earlier: dict[str, AnyNode] = {member.id: member for member in self.before.members}
        pairs = [(earlier[now.id], now) for now in _members(self.after) if now.id in earlier]
        return [(was, now) for was, now in pairs if _changes(was, now)]

    def moved_share(self) -> float:
        return moved_share(_for_placement(self.before), _for_placement(self.after))

    def as_json(self) -> dict[str, object]:
        return {
            "from": self.before.epoch,
            "to": self.after.epoch,
            "joined": nodes_json(self.joined()),
            "left": nodes_json(self.left()),
            "changed": [{"from": node_json(was), "to": node_json(now)} for was, now in self.changed()],
            "moved_share": self.moved_share(),
        }

    def say(self) -> None:
        say(f"From epoch {self.before.epoch} to epoch {self.after.epoch}:")
        for member in self.left():
            say(f"- {member.name} at {member.address}", color="red")
        for member in self.joined():
            say(f"+ {member.name} at {member.address}", color="green")
        for was, now in self.changed():
            say(f"~ {now.name}: {_changes(was, now)}", color="yellow")
        if not (self.left() or self.joined() or self.changed()):
            say("The members are the same.")
        share = self.moved_share()
        say(f"About {share:.1%} of the stored copies move to another node." if share else "No data moves.")


def _members(record: Activation) -> list[AnyNode]:
    members: list[AnyNode] = list(record.members)
    return by_name(members)


def _only_in(record: Activation, other: Activation) -> list[AnyNode]:
    others = {member.id for member in other.members}
    return [member for member in _members(record) if member.id not in others]


def _changes(was: AnyNode, now: AnyNode) -> str:
    values = ((field, getattr(was, field), getattr(now, field)) for field in _COMPARED)
    return ", ".join(f"{field} {old!r} to {new!r}" for field, old, new in values if old != new)


def _for_placement(record: Activation) -> group_pb2.Epoch:
    members = (
        group_pb2.Node(id=m.id, zone=m.zone, weight=m.weight, store_address=m.store_address)
        for m in record.members
    )
    return group_pb2.Epoch(members=members, copies=record.copies, cluster_id=record.cluster_id)
