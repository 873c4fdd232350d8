"""Replaces a file atomically: a temporary file is written, synced, and then renamed over it."""

import errno
import os
import secrets
import stat
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from contextlib import ExitStack, aclosing, asynccontextmanager, suppress
from typing import IO

from sheepgroup.background_io import BackgroundIO

PRIVATE = 0o600
_ACL = "system.posix_acl_access"


def sync(descriptor: int) -> None:
    """Does nothing where there is nothing to sync, as on a pipe or a terminal."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise


@asynccontextmanager
async def replacing(
    name: str, folder: int, new_mode: int, threads: Executor | None = None
) -> AsyncIterator[IO[bytes]]:
    """A file that becomes `name`, in the folder with this descriptor. The caller then syncs the folder.

    A new file gets `new_mode`, less the umask. One that replaces a file is open to the same users as that.
    """
    temporary = f".sheepgroup-{secrets.token_hex(8)}"
    # Start private: a user who opened the file under a wider mode could still read it after a chmod.
    mode = PRIVATE if _regular_file(name, folder) else new_mode
    with ExitStack() as undo:
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder)
        undo.callback(os.unlink, temporary, dir_fd=folder)
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            if old := _regular_file(name, folder):
                _copy_access(old, _acl(name, folder), descriptor)
            async with aclosing(BackgroundIO(threads)) as syncing:
                await syncing.start(sync, descriptor)
                await syncing.finish()
        os.rename(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
        undo.pop_all()


def _regular_file(name: str, folder: int) -> os.stat_result | None:
    with suppress(FileNotFoundError):
        if stat.S_ISREG((status := os.lstat(name, dir_fd=folder)).st_mode):
            return status
    return None


def _acl(name: str, folder: int) -> bytes | None:
    try:
        # getxattr has no dir_fd, and the file may not be ours to open.
        return os.getxattr(f"/proc/self/fd/{folder}/{name}", _ACL, follow_symlinks=False)
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.ENOTSUP):
            raise
        return None


def _copy_access(old: os.stat_result, acl: bytes | None, temporary: int) -> None:
    # Only root may give a file away, and others may give it only to a group of their own.
    with suppress(OSError):
        os.fchown(temporary, -1, old.st_gid)
    mode = old.st_mode & 0o777
    if os.fstat(temporary).st_gid != old.st_gid:
        # The group differs, so "group" and "others" now cover other users. Keep only what both allowed.
        common = 0 if acl else mode >> 3 & mode & 0o7
        mode, acl = mode & 0o700 | common << 3 | common, None
    if acl:
        os.setxattr(temporary, _ACL, acl)
    else:
        _remove_acl(temporary)
    os.fchmod(temporary, mode)
    with suppress(OSError):
        os.fchown(temporary, old.st_uid, -1)


def _remove_acl(temporary: int) -> None:
    """A new file inherits its folder's default ACL, which the file that it replaces did not have."""
    try:
        os.removexattr(temporary, _ACL)
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.ENOTSUP):
            raise
