"""The stream in words. Incarnations go by their first four digits."""

from collections.abc import Iterable, Iterator, Sequence

from sheepgroup.driver import Event, Incarnation, Message, View
from sheepgroup.group import messages
from sheepgroup.group.lock_messages import LockMessage


def describe(reader: Incarnation, events: Sequence[Event]) -> Iterator[str]:
    """Each view that a member delivers, but a message only when it comes back to its sender."""
    for event in events:
        if isinstance(event, View):
            left = "".join(f", {_short([member])} {why}" for member, why in event.left.items())
            yield f"sees view {event.number} of {_short(event.members)}{left}"
        elif isinstance(event, Message) and event.sender == reader:
            yield f"has sent {_summary(messages.MESSAGES.decode(event.payload))}"


def _short(incarnations: Iterable[Incarnation]) -> str:
    return " ".join(incarnation[:2].hex() for incarnation in incarnations)


def _summary(message: messages.GroupMessage) -> str:
    kind = type(message).__name__
    match message:
        case messages.Hello(tip=tip):
            return f"{kind}: term {tip.term} ({tip.hash[:2].hex()}), served {tip.served_term}"
        case messages.Proposal(entry=entry) | messages.ShareRecord(entry=entry):
            names = " ".join(member.name for member in entry.record.members)
            return f"{kind}: term {entry.record.term} ({entry.hash[:2].hex()}) of {names}"
        case messages.Refuse():
            return f"{kind}: {_short([message.member])} {message.code}"
        case _ if isinstance(message, LockMessage):
            return repr(message)
    return kind
