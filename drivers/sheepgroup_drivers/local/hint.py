"""The hint: one file, replaced by renaming a temporary file. It may be lost, so nothing is synced."""

import asyncio
import logging
import os
import zlib
from collections.abc import Callable, Collection

from sheepgroup.driver import Incarnation
from sheepgroup_drivers.local.folder import PRIVATE_FILE, Folder

log = logging.getLogger(__name__)


def read(folder: Folder) -> bytes:
    try:
        data = folder.hint.read_bytes()
    except OSError:
        return b""
    return data[4:] if zlib.crc32(data[4:]).to_bytes(4) == data[:4] else b""


def write_temporary(folder: Folder, author: Incarnation, hint: bytes) -> set[Incarnation]:
    """Writes the hint to the author's temporary file. Returns every incarnation that has files now."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    with open(os.open(folder.temporary_hint(author), flags, PRIVATE_FILE), "wb") as file:
        file.write(zlib.crc32(hint).to_bytes(4) + hint)
    return folder.owners()


def publish(folder: Folder, author: Incarnation, outsiders: Collection[Incarnation]) -> None:
    # A dropped member may be frozen just before its rename. Removing its temporary file keeps it from
    # overwriting this hint with an older one when it wakes.
    for outsider in outsiders:
        folder.temporary_hint(outsider).unlink(missing_ok=True)
    folder.temporary_hint(author).rename(folder.hint)


class HintWriter:
    def __init__(
        self, folder: Folder, me: Incarnation, members_now: Callable[[], Collection[Incarnation]]
    ) -> None:
        self._folder, self._me, self._members_now = folder, me, members_now
        self._unwritten: bytes | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def idle(self) -> bool:
        return not self._task or self._task.done()

    def write_soon(self, hint: bytes) -> None:
        self._unwritten = hint
        if self.idle:
            self._task = asyncio.create_task(self._write())

    async def flush(self) -> None:
        if self._task:
            await asyncio.wait([self._task])

    async def _write(self) -> None:
        while (hint := self._unwritten) is not None:
            self._unwritten = None
            try:
                owners = await asyncio.to_thread(write_temporary, self._folder, self._me, hint)
                # Check membership only after the file exists: if this member is dropped later, the next
                # writer finds the file and removes it.
                if self._me in (members := self._members_now()):
                    await asyncio.to_thread(publish, self._folder, self._me, owners.difference(members))
            except OSError as error:
                log.debug("The hint was not kept: %s.", error)
