"""The hint: one file, which a member replaces by renaming a draft. Nothing is synced, as it may be lost."""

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


def draft(folder: Folder, author: Incarnation, hint: bytes) -> set[Incarnation]:
    """Returns all who have files now, and so might have a draft too."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    with open(os.open(folder.hint_draft(author), flags, PRIVATE_FILE), "wb") as file:
        file.write(zlib.crc32(hint).to_bytes(4) + hint)
    return folder.owners()


def publish(folder: Folder, author: Incarnation, outsiders: Collection[Incarnation]) -> None:
    # A member that froze here and was dropped would rename its older hint over this one when it wakes.
    for outsider in outsiders:
        folder.hint_draft(outsider).unlink(missing_ok=True)
    folder.hint_draft(author).rename(folder.hint)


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
                owners = await asyncio.to_thread(draft, self._folder, self._me, hint)
                # Asked once the draft is there: whoever drops this member later will find it, and remove it.
                if self._me in (members := self._members_now()):
                    await asyncio.to_thread(publish, self._folder, self._me, owners.difference(members))
            except OSError as error:
                log.debug("The hint was not kept: %s.", error)
