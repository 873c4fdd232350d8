"""For which terms a store may speak, when it may have been emptied, restored, rolled back or given up."""

from collections.abc import Container, Iterable

from msgspec.structs import replace

from sheepgroup.store.messages import Spans, term_in
from sheepgroup.store.shelf import Label

_MAX_SPANS = 16
_OPEN_END = (1 << 32) - 1


def at_start(
    label: Label, node: str, served_term: int, marked_fence: int, missing: Container[int], copied: bool
) -> Label:
    """`served_term` is the daemon's. Noted outside the store are `marked_fence`, the last in which a store of
    this node took part, and `missing`, the fences after which the node started without its store."""
    if label.node and label.fence < marked_fence and label.fence in missing:
        after = term_in(label.fence) + 1
        label = replace(interrupted(label, after), missed=_doubt_from(after, label.missed))
    elif not label.node or label.fence < marked_fence:
        label = replace(
            label,
            node=node,
            fence=marked_fence,
            lost_through=max(served_term, term_in(marked_fence)),
            removed_in=label.removed_in if label.node else served_term,
        )
    if copied:
        # A copy of a running store may have a late label, and yet lack the rows of earlier terms.
        first = 0 if label.stopped_cleanly is False else term_in(label.fence)
        label = replace(label, copied=_doubt_from(first, label.copied))
    elif not label.stopped_cleanly:
        label = interrupted(label, term_in(label.fence))
    return replace(label, stopped_cleanly=False)


def interrupted(label: Label, term: int) -> Label:
    """The store may have gone back to a snapshot from this term."""
    return replace(label, interrupted=_doubt_from(term, label.interrupted))


def _doubt_from(term: int, earlier: Spans) -> Spans:
    """The new span stays open until the store enters a term.

    The daemon's log may hold later records, which were served only after the backup or snapshot was taken.
    The daemon does not report those terms as lost, since it has their records.
    """
    spans = sorted({*earlier, (term, _OPEN_END)})
    # The label must stay small however often the node crashes. To doubt more terms is safe.
    while len(spans) > _MAX_SPANS:
        spans[:2] = [(spans[0][0], max(spans[0][1], spans[1][1]))]
    return tuple(spans)


def first_term_to_read(label: Label, served_term: int) -> int:
    """From where to look for the node's removal; 0 for the present, if it has no data to give up."""
    return min(term_in(label.fence), served_term)


def must_give_up(label: Label, term: int, removed: Iterable[str]) -> bool:
    return label.node in removed and term > label.removed_in


def given_up(label: Label, term: int) -> Label:
    """The label of the empty store with which a removed node goes on."""
    # Its doubts stay, since they may reach beyond the removal.
    return replace(
        label, lost_through=max(term, label.lost_through), removed_in=term, scrubbed_through="", anchor=""
    )
