"""The messages by which the leader finds out who is sick, and sets it aside."""

from msgspec import Struct

from sheepgroup.group.records import Member, NodeId


class Mark(Struct, frozen=True, array_like=True):
    """Says that a node is set aside. `reason` is a phrase for the epoch log."""

    member: Member
    reason: str


class _Message(Struct, array_like=True, tag=True):
    pass


class AskCheck(_Message):
    """From a node that has had a stall, or from one that is set aside and ready to return."""


class Check(_Message):
    """The leader's request for a `Checked` from every node in the group."""

    id: bytes
    returning: list[NodeId]
    """The nodes that ask to return. Their storage ports are dialled, and they dial the members'."""


class Checked(_Message):
    id: bytes
    well: bool
    """Nothing has been slow of late, and the probe was quick."""
    stalled: bool
    """It has had a whole stall of late."""
    sick: bool
    """It is not well, and its stalls repeat."""
    unreached: list[NodeId] = []


class Verdict(_Message):
    """Replaces both fields of the group's state, if its sender is still the leader."""

    aside: dict[NodeId, Mark]
    spared: list[NodeId]


CheckMessage = AskCheck | Check | Checked | Verdict
