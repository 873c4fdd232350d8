"""For which terms a store may speak, when it may have been emptied, restored, moved or given up."""

from collections.abc import Iterable

from msgspec.structs import replace

from sheepgroup.store.messages import term_in
from sheepgroup.store.shelf import Label

_MAX_SPANS = 16


def at_start(label: Label, node: str, served_term: int, marked_fence: int, copied: bool) -> Label:
    """`served_term` is the daemon's, and `marked_fence` the store's last, as noted outside the store."""
    if not label.node or label.fence < marked_fence:
        return replace(
            label,
            node=node,
            fence=marked_fence,
            lost_through=max(served_term, term_in(marked_fence)),
            removed_in=label.removed_in if label.node else served_term,
        )
    if not copied:
        return label
    # A term after these shows in the epoch log as lost. The daemon's files may have been copied later.
    span = term_in(label.fence), max(term_in(label.fence), served_term)
    spans = sorted({*label.doubted, span})
    # A volume that is relabelled at each start looks copied each time. To doubt more terms is safe.
    while len(spans) > _MAX_SPANS:
        spans[:2] = [(spans[0][0], max(spans[0][1], spans[1][1]))]
    return replace(label, doubted=tuple(spans))


def first_term_to_read(label: Label, served_term: int) -> int:
    """From where to look for the node's removal; 0 for the present, if it has no data to give up."""
    return min(term_in(label.fence), served_term)


def must_give_up(label: Label, term: int, removed: Iterable[str]) -> bool:
    return label.node in removed and term > label.removed_in


def given_up(label: Label, term: int) -> Label:
    """The label of the empty store with which a removed node goes on."""
    return Label(label.node, label.fence, max(term, label.lost_through), removed_in=term)
