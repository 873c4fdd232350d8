"""Tells a store whose files were copied or restored from one that has only stopped or crashed.

The database names an empty file beside it, with that file's ctime, which no tool can set. The file is
replaced at each start and clean stop, so that an older database names one that is gone or was put back,
however little else a restore has touched. A snapshot of the whole file system keeps all this, and is
doubted as a crash is.
"""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from sheepgroup.folders import sync_folder
from sheepgroup.store.disk import DATABASE, Disk
from sheepgroup.store.messages import Refused
from sheepgroup.store.space import unless_full


class Anchor:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk

    def holds(self) -> bool:
        return self._disk.shelf.label.anchor in map(self._describe, self._files())

    def renew(self) -> None:
        """Call only once the label says what `holds` has found, since this hides it."""
        if file := self._make():
            with suppress(Refused):
                self._disk.relabel(replace(self._disk.shelf.label, anchor=self._describe(file)))
        for each in self._files():
            if not self._disk.shelf.label.anchor.startswith(each.name):
                each.unlink()

    def _files(self) -> list[Path]:
        return list(self._disk.folder.glob("anchor-*"))

    def _describe(self, file: Path) -> str:
        return f"{file.name} {file.stat().st_ctime_ns} {file.with_name(DATABASE).stat().st_ino}"

    def _make(self) -> Path | None:
        file = self._disk.folder / f"anchor-{secrets.token_hex(8)}"
        with unless_full(), file.open("xb") as opened:
            os.fsync(opened.fileno())
            sync_folder(file.parent)
            return file
        return None
