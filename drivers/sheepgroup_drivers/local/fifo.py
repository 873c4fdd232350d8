"""Each member's FIFO, through which the others wake it and notice its death.

The kernel closes the reading end when the owner dies, and tells every writer at once. No process id is
involved, so neither a reboot nor a reused id can pass for a live member.
"""

import errno
import os
from contextlib import suppress

from sheepgroup.driver import Incarnation
from sheepgroup_drivers.local.folder import PRIVATE_FILE, Folder


def create(folder: Folder, owner: Incarnation) -> int:
    """Returns the reading end. A FIFO without a reader looks dead, so it is renamed only once it is open."""
    temporary = folder.temporary(owner)
    os.mkfifo(temporary, PRIVATE_FILE)
    descriptor = os.open(temporary, os.O_RDWR | os.O_NONBLOCK)
    try:
        temporary.rename(folder.fifo(owner))
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def connect(folder: Folder, owner: Incarnation) -> int | None:
    """Returns a writing end, which polls as readable when the owner dies; None if it is dead already."""
    try:
        return os.open(folder.fifo(owner), os.O_WRONLY | os.O_NONBLOCK)
    except OSError as error:
        if error.errno in (errno.ENXIO, errno.ENOENT):
            return None
        raise


def is_alive(folder: Folder, owner: Incarnation) -> bool:
    descriptor = connect(folder, owner)
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is not None


def notify(descriptor: int) -> None:
    with suppress(BlockingIOError, BrokenPipeError):
        os.write(descriptor, b"\0")


def clear(descriptor: int) -> None:
    with suppress(BlockingIOError):
        os.read(descriptor, 4096)
