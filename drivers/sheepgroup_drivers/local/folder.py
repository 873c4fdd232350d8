"""The folder that a group shares, and the names of the files in it."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from sheepgroup.driver import DriverError, Incarnation

PRIVATE_FILE = 0o600
_SEGMENT = re.compile(r"(\d+)\.segment")
_MEMBER_FILE = re.compile(r"([0-9a-f]{32})\.(?:bell|ring|draft|hint)")


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        # Segments have a folder of their own, small enough for one atomic system call to list.
        self._order = path / "order"
        self._members = path / "members"
        self.hint = self._order / "hint"

    def prepare(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise DriverError(f"The local driver needs a folder, but {self.path} is a file.")
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        outer = self.path.stat()
        open_to_all = outer.st_mode & stat.S_IWOTH and not outer.st_mode & stat.S_ISVTX
        if open_to_all or outer.st_uid not in (0, os.geteuid()):
            raise DriverError(f"Other users may replace the files in {self.path}; choose a private folder.")
        for part in (self._order, self._members):
            part.mkdir(mode=0o700, exist_ok=True)
            inner = part.lstat()
            if inner.st_uid != os.geteuid() or inner.st_mode & 0o077:
                raise DriverError(f"{part} is not private to this user; remove it, or choose another folder.")

    def segment(self, number: int) -> Path:
        return self._order / f"{number}.segment"

    def segments(self) -> list[int]:
        return sorted(int(found[1]) for found in map(_SEGMENT.fullmatch, os.listdir(self._order)) if found)

    def fifo(self, owner: Incarnation) -> Path:
        return self._members / f"{owner.hex()}.bell"  # The name that version 0.1.1 looks for.

    def ring(self, owner: Incarnation) -> Path:
        return self._members / f"{owner.hex()}.ring"

    def temporary(self, owner: Incarnation) -> Path:
        """Where a member makes a file that others must not see half made."""
        return self._members / f"{owner.hex()}.draft"

    def temporary_hint(self, owner: Incarnation) -> Path:
        return self._members / f"{owner.hex()}.hint"

    def owners(self) -> set[Incarnation]:
        names = os.listdir(self._members)
        return {bytes.fromhex(found[1]) for found in map(_MEMBER_FILE.fullmatch, names) if found}

    def remove_files_of(self, owner: Incarnation) -> None:
        for path in (self.temporary(owner), self.temporary_hint(owner), self.fifo(owner), self.ring(owner)):
            with suppress(FileNotFoundError):
                path.unlink()

    def remove_segments_before(self, number: int) -> None:
        """Oldest first, so that while a segment exists, no later one has been removed."""
        for old in self.segments():
            if old < number:
                self.segment(old).unlink(missing_ok=True)
