"""What makes files and folders outlast a power cut, and keeps other users out of them."""

import errno
import logging
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
lazy import ctypes

PRIVATE_UMASK = 0o077

_FALLOC_FL_KEEP_SIZE = 1

log = logging.getLogger(__name__)


def sync_folder(folder: Path) -> None:
    """A new or moved file survives a power cut only once its folder has been synced."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    missing = [path for path in (folder, *folder.absolute().parents) if not path.exists()]
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        for path in missing:
            sync_folder(path.parent)
    except OSError:
        # Or the next call would find the folders there, and take them for synced.
        for path in missing:
            with suppress(OSError):
                path.rmdir()
        raise


def drop_cache(descriptor: int) -> None:
    """Asks the kernel to forget a file's pages, and with them whatever a failed sync left only there."""
    # Dirty pages are not dropped. An error here is of an earlier write, which nobody has relied on.
    with suppress(OSError):
        os.fdatasync(descriptor)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def write_again(path: Path) -> None:
    """Makes the disk hold what a file reads as. Nobody else may be writing it.

    A failed sync leaves its pages readable and marked clean, so a later sync succeeds without writing them.
    """
    with path.open("r+b") as file:
        content = file.read()
        # The file system then looks up anew where the pages belong, which the failure may have undone.
        drop_cache(file.fileno())
        file.seek(0)
        file.write(content)
        file.flush()
        os.fdatasync(file.fileno())


def preallocate(descriptor: int, size: int) -> None:
    """Gives a file blocks for its first `size` bytes, and leaves its length alone.

    It does nothing on a file system that cannot do so. Any truncation frees the blocks past the end again.
    """
    if _fallocate()(descriptor, _FALLOC_FL_KEEP_SIZE, 0, size):
        code = ctypes.get_errno()
        if code in (errno.ENOSPC, errno.EDQUOT):
            raise OSError(code, os.strerror(code))


@cache
def _fallocate() -> Callable[[int, int, int, int], int]:
    """Python has only `posix_fallocate`, which makes the file longer."""
    library = ctypes.CDLL(None, use_errno=True)
    function = getattr(library, "fallocate64", None) or library.fallocate
    function.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
    return function


def is_open_to_others(path: Path) -> bool:
    try:
        return bool(path.stat().st_mode & PRIVATE_UMASK)
    except OSError:
        return False


def close_to_others(path: Path) -> None:
    """Takes every right from the group and from others. What is closed already keeps its ctime."""
    if is_open_to_others(path):
        try:
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~PRIVATE_UMASK)
        except OSError as error:
            log.warning("Cannot close %s to other users: %s. Check who owns it.", path, error.strerror)
