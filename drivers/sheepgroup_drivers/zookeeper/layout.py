"""Where things are, under the folder `v2` of the cluster's path.

roster                 the newest view; changed only by compare-and-set, together with its queue entry
members/INCARNATION    the fence: each write of the member sets it, and the view that drops it deletes it
alive/INCARNATION      ephemeral: first the request to join, then the sign that the session lives
alive/INCARNATION-bye-MAC
                       ephemeral: the wish to leave, so that those who leave together share a view
queue                  its data is the floor: the position below which all entries are deleted
queue/SEGMENT/eINDEX   the entries, numbered by the server
heads/SEGMENT          there while the segment is open. Its version counts the entries. It holds the newest
                       if that is small, so that one read brings that entry and sets the next watch
packs/POSITION         copies of the entries from there on, which the members of a large group read instead
hint                   what a member last asked the driver to remember

Views, messages, requests to join and the hint are sealed. Fences and the floor hold only positions.
"""

from sheepgroup.driver import Incarnation

Position = int
"""A place in the queue: the segment, and below it 32 bits of index."""

ENTRY_PREFIX = "e"
GOODBYE_INFIX = "-bye-"
SEALED_FOLDER = "v2"


def position_of(segment: int, index: int) -> Position:
    return segment << 32 | index


def segment_of(position: Position) -> int:
    return position >> 32


def index_of(position: Position) -> int:
    return position & 0xFFFF_FFFF


class Layout:
    def __init__(self, root: str) -> None:
        self.root = root
        self.view = f"{root}/roster"
        self.hint = f"{root}/hint"
        self.members = f"{root}/members"
        self.alive = f"{root}/alive"
        self.queue = f"{root}/queue"
        self.heads = f"{root}/heads"
        self.packs = f"{root}/packs"
        self.folders = (self.members, self.alive, self.queue, self.heads, self.packs)

    def fence(self, member: Incarnation) -> str:
        return f"{self.members}/{member.hex()}"

    def session_node(self, member: Incarnation) -> str:
        return f"{self.alive}/{member.hex()}"

    def goodbye(self, member: Incarnation, mac: str) -> str:
        return self.session_node(member) + GOODBYE_INFIX + mac

    def segment(self, segment: int) -> str:
        return f"{self.queue}/{segment}"

    def head(self, segment: int) -> str:
        return f"{self.heads}/{segment}"

    def entry(self, position: Position) -> str:
        return f"{self.segment(segment_of(position))}/{ENTRY_PREFIX}{index_of(position):010}"

    def pack(self, position: Position) -> str:
        return f"{self.packs}/{position}"
