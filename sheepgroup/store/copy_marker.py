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


class CopyMarker:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk

    def is_original(self) -> bool:
        return self._disk.index.superblock.copy_marker in map(self._describe, self._files())

    def renew(self) -> None:
        """Makes a new marker.

        That hides any earlier copying, so first save in the superblock what `is_original` said.
        """
        if file := self._make():
            with suppress(Refused):
                self._disk.save_superblock(
                    replace(self._disk.index.superblock, copy_marker=self._describe(file))
                )
        for each in self._files():
            if not self._disk.index.superblock.copy_marker.startswith(each.name):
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
