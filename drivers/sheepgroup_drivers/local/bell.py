"""Doorbells: FIFOs that only their owner reads.

The kernel closes the reading end when the owner dies, and tells every writer at once. No process id is
involved, so neither a reboot nor a reused id can pass for a live member.
"""

import errno
import os
from contextlib import suppress

from sheepgroup.driver import Incarnation
from sheepgroup_drivers.local.folder import PRIVATE_FILE, Folder


def hang(folder: Folder, owner: Incarnation) -> int:
    """The owner's end. The bell gets its name only once it is open, so it never looks dead."""
    draft = folder.draft(owner)
    os.mkfifo(draft, PRIVATE_FILE)
    bell = os.open(draft, os.O_RDWR | os.O_NONBLOCK)
    try:
        draft.rename(folder.bell(owner))
    except OSError:
        os.close(bell)
        raise
    return bell


def reach(folder: Folder, owner: Incarnation) -> int | None:
    """An end to ring, which turns readable when the owner dies; None if it is dead already."""
    try:
        return os.open(folder.bell(owner), os.O_WRONLY | os.O_NONBLOCK)
    except OSError as error:
        if error.errno in (errno.ENXIO, errno.ENOENT):
            return None
        raise


def is_alive(folder: Folder, owner: Incarnation) -> bool:
    bell = reach(folder, owner)
    if bell is not None:
        os.close(bell)
    return bell is not None


def ring(bell: int) -> None:
    with suppress(BlockingIOError, BrokenPipeError):
        os.write(bell, b"\0")


def silence(bell: int) -> None:
    with suppress(BlockingIOError):
        os.read(bell, 4096)
