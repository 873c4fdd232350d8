"""Writes node directories for a told history, where running it would take too long."""

import copy
import hashlib
from datetime import UTC, datetime

from sheepgroup.disk import directory, frames
from sheepgroup.disk.epoch_log import EMPTY_LOG
from sheepgroup.group.log import LogWrite
from sheepgroup.group.records import Branch, Change, Entry, Member, Record, Start

BEGINNING = datetime(2027, 1, 2, 9, tzinfo=UTC)
DETAILS = {"goodbye": "said goodbye", "gone": "process gone", "silent": "silent for 3.0 s"}


class Story:
    """Each step is a record, ten minutes after the last. Each node's log ends where it last took part."""

    def __init__(self, folder, names, copies=2):
        self.folder, self.copies = folder, copies
        self.known, self.dirs, self.last_terms = {}, {}, {}
        self.entries, self.members = [], []
        self.lineage = (Branch(1, hashlib.md5(str(folder).encode()).hexdigest()),)
        self._add(names, [self._change(name, "joined") for name in names], Start.FORMAT)

    def join(self, *names):
        return self._add([*self.members, *names], [self._change(name, "joined") for name in names])

    def leave(self, *names, how="gone"):
        changes = [self._change(name, how, DETAILS[how]) for name in names]
        return self._add([name for name in self.members if name not in names], changes)

    def restart(self):
        return self._add(self.members, [], Start.GATHERED)

    def force(self, *names):
        self.lineage += (Branch(len(self.entries) + 1, "+".join(names)),)
        changes = [self._change(name, "left-out") for name in self.members if name not in names]
        return self._add(names, changes, Start.FORCED)

    def branch(self):
        """A copy that goes its own way. Write it after the original."""
        other = copy.copy(self)
        other.entries, other.last_terms = list(self.entries), {}
        return other

    def write(self):
        """Returns the directories by name."""
        log = [
            frames.encode_frame(LogWrite(term, [entry], term - 1, 0))
            + frames.encode_frame(LogWrite(term + 1, (), term, 0))
            for term, entry in enumerate(self.entries, 1)
        ]
        for name, term in self.last_terms.items():
            (self.dirs[name] / directory.LOG_FILE).write_bytes(EMPTY_LOG + b"".join(log[:term]))
        return self.dirs

    def _member(self, name):
        if name not in self.known:
            number = len(self.known)
            self.dirs[name] = self.folder / f"d{number}"
            with directory.open_node(self.dirs[name], name) as (identity, _):
                address = f"127.0.1.{number + 1}"
                self.known[name] = Member(identity.id, name, "", 1.0, f"{address}:7000", f"{address}:7001")
        return self.known[name]

    def _change(self, name, kind, detail=""):
        return Change(self._member(name).id, name, kind, detail)

    def _add(self, names, changes, start=Start.NONE):
        parent, term = self.entries[-1] if self.entries else None, len(self.entries) + 1
        record = Record(
            term=term,
            epoch=parent.record.epoch + (set(names) != set(self.members)) if parent else 1,
            parent=parent.hash if parent else b"",
            lineage=self.lineage,
            copies=self.copies,
            members=tuple(sorted(map(self._member, names), key=lambda member: member.id)),
            time_ms=int(BEGINNING.timestamp() + (term - 1) * 600) * 1000,
            start=start,
            ordered_by="root@admin" if start in (Start.FORMAT, Start.FORCED) else "",
            changes=tuple(changes),
            lease_s=3.0,
        )
        self.entries.append(Entry.of(record))
        self.members = list(names)
        self.last_terms |= dict.fromkeys(names, term)
        return self


def forked(folder):
    """Three nodes. n2 is forced to start from epoch 5 while the others go on."""
    story = Story(folder, ["n0", "n1", "n2"])
    story.leave("n1", how="silent").join("n1").restart().leave("n0", how="goodbye").join("n0")
    alone = story.branch().force("n2").restart()
    story.leave("n2").restart().write()
    return alone.write()


def hundred(folder):
    """A hundred nodes that are upgraded ten at a time, lose power, and are forced to start without five."""
    names = [f"rack{number // 10}-n{number % 10}" for number in range(100)]
    story = Story(folder, names)
    for rack in range(10):
        story.leave(*names[rack * 10 : rack * 10 + 10], how="goodbye").join(
            *names[rack * 10 : rack * 10 + 10]
        )
        story.leave(names[rack * 7], how="silent").leave(names[rack * 9 + 1])
        story.join(names[rack * 7]).join(names[rack * 9 + 1])
    return story.restart().force(*names[:20], *names[25:]).join(names[20]).write()
