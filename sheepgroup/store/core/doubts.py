"""In which terms a store may have lost writes, by being emptied, restored, rolled back or removed."""

from collections.abc import Container, Iterable

from msgspec.structs import replace

from sheepgroup.store.index import Superblock
from sheepgroup.store.messages import TermRanges, term_in

_MAX_SPANS = 16
_OPEN_END = (1 << 32) - 1


def at_start(
    superblock: Superblock,
    node: str,
    served_term: int,
    marked_fence: int,
    store_missing_at: Container[int],
    copied: bool,
) -> Superblock:
    """The superblock with which a store starts, given how it was found.

    `served_term` is the last that the daemon served. `marked_fence` and `store_missing_at` come from
    `store.term`: the last fence at which a store of this node ran, and those after which the node started
    without it.
    """
    if superblock.node and superblock.fence < marked_fence and superblock.fence in store_missing_at:
        after = term_in(superblock.fence) + 1
        superblock = replace(interrupted(superblock, after), missed=_doubt_from(after, superblock.missed))
    elif not superblock.node or superblock.fence < marked_fence:
        superblock = replace(
            superblock,
            node=node,
            fence=marked_fence,
            lost_through=max(served_term, term_in(marked_fence)),
            removed_in=superblock.removed_in if superblock.node else served_term,
        )
    if copied:
        # A copy of a running store may have a recent superblock, and yet lack the rows of earlier terms.
        first = 0 if superblock.stopped_cleanly is False else term_in(superblock.fence)
        superblock = replace(superblock, copied=_doubt_from(first, superblock.copied))
    elif not superblock.stopped_cleanly:
        superblock = interrupted(superblock, term_in(superblock.fence))
    return replace(superblock, stopped_cleanly=False)


def interrupted(superblock: Superblock, term: int) -> Superblock:
    """Doubts the terms from this one on: the store may have gone back to a snapshot taken in it."""
    return replace(superblock, interrupted=_doubt_from(term, superblock.interrupted))


def _doubt_from(term: int, earlier: TermRanges) -> TermRanges:
    """Adds a range of doubted terms, which has no end until the store next enters a term.

    It cannot end at the last term that the store knows. A backup may have been taken when the daemon had
    stored later records and not yet served them, and nothing else shows that their writes are gone.
    """
    spans = sorted({*earlier, (term, _OPEN_END)})
    # The superblock must stay small however often the node crashes, and to doubt more terms is safe.
    while len(spans) > _MAX_SPANS:
        spans[:2] = [(spans[0][0], max(spans[0][1], spans[1][1]))]
    return tuple(spans)


def first_term_to_read(superblock: Superblock, served_term: int) -> int:
    """The term from which to search the epoch log for this node's removal; 0 if the store is new."""
    return min(term_in(superblock.fence), served_term)


def must_give_up(superblock: Superblock, term: int, removed: Iterable[str]) -> bool:
    return superblock.node in removed and term > superblock.removed_in


def given_up(superblock: Superblock, term: int) -> Superblock:
    """The superblock of the empty store with which a removed node goes on."""
    # The doubted terms are kept, since some may be later than the removal.
    return replace(
        superblock,
        lost_through=max(term, superblock.lost_through),
        removed_in=term,
        scrubbed_through="",
        copy_marker="",
    )
