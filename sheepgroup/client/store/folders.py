"""Whole folders, in and out, several files at a time."""

import asyncio
import errno
import os
import stat
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from sheepgroup.client.store.atomic_files import PRIVATE, replacing, sync
from sheepgroup.client.store.client import AsyncStoreClient
from sheepgroup.client.store.streams import FileChanged, Progress
from sheepgroup.errors import InvalidInput, NotFound
from sheepgroup.folders import make_folder
from sheepgroup.rpc.store_pb2 import ObjectInfo
from sheepgroup.store_protocol import MAX_SMALL_BYTES, check_key

_AT_ONCE = 96
_LARGE_AT_ONCE = 2
_SYNCS_AT_ONCE = 32
"""Many, because a file system serves all the syncs that are waiting with one commit."""
_BAD_PLACE = (errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG)


@dataclass
class Copied:
    objects: int = 0
    size: int = 0
    skipped: list[str] = field(default_factory=list)
    """A sentence for each file or object that was left out."""


class _Transfer:
    def __init__(self, total: int, progress: Progress | None) -> None:
        self.copied = Copied()
        self._total, self._done, self._progress = total, 0, progress
        self._large = asyncio.Semaphore(_LARGE_AT_ONCE)

    async def one(self, size: int, copy: Callable[[Progress], Awaitable[ObjectInfo]]) -> None:
        counted = 0

        def advance(done: int, _: int) -> None:
            nonlocal counted
            self._done, counted = self._done + done - counted, done
            if self._progress:
                self._progress(self._done, self._total)

        if size > MAX_SMALL_BYTES:
            async with self._large:
                info = await copy(advance)
        else:
            info = await copy(advance)
        advance(info.size, 0)
        self.copied.objects += 1
        self.copied.size += info.size

    async def each[T](self, items: AsyncIterator[T], work: Callable[[T], Awaitable[None]]) -> Copied:
        turn = asyncio.Lock()

        async def worker() -> None:
            while True:
                async with turn:
                    item = await anext(items, None)
                if item is None:
                    return
                await work(item)

        workers = [asyncio.create_task(worker()) for _ in range(_AT_ONCE)]
        try:
            await asyncio.gather(*workers)
        finally:
            for task in workers:
                task.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
        return self.copied


def _folder_prefix(prefix: str) -> str:
    return prefix if not prefix or prefix.endswith("/") else prefix + "/"


def _walk(folder: Path, prefix: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
    ahead = [(str(folder), prefix)]
    while ahead:
        path, its_prefix = ahead.pop()
        with os.scandir(path) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    ahead.append((entry.path, f"{its_prefix}{entry.name}/"))
                else:
                    yield its_prefix + entry.name, entry


async def put_folder(
    store: AsyncStoreClient, prefix: str, folder: Path, progress: Progress | None = None
) -> Copied:
    """Stores each regular file as PREFIX/its/path. If a name cannot be a key, nothing is stored."""
    prefix, total = _folder_prefix(prefix), 0
    for key, entry in _walk(folder, prefix):
        if entry.is_file(follow_symlinks=False):
            try:
                check_key(key)
            except InvalidInput as error:
                raise InvalidInput(f"Cannot store {entry.path!r}. {error}") from None
            total += entry.stat().st_size
    transfer = _Transfer(total, progress)

    async def entries() -> AsyncIterator[tuple[str, os.DirEntry[str]]]:
        for found in _walk(folder, prefix):
            yield found

    async def put(found: tuple[str, os.DirEntry[str]]) -> None:
        key, entry = found
        regular = entry.is_file(follow_symlinks=False)
        if not (file := regular and _open_regular(folder, key[len(prefix) :])):
            transfer.copied.skipped.append(f"{entry.path!r} is not a regular file.")
            return
        with file:
            size = os.fstat(file.fileno()).st_size
            try:
                await transfer.one(size, lambda told: store.put_from(key, file, progress=told))
            except FileChanged:
                transfer.copied.skipped.append(f"{entry.path!r} changed while it was read.")

    return await transfer.each(entries(), put)


def _open_regular(folder: Path, path: str) -> IO[bytes] | None:
    """None if something else has taken the place of the file, or of a folder above it, since the walk."""
    *parents, name = path.split("/")
    try:
        with _descend(folder, parents) as parent:
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENOTDIR):
            return None
        error.filename = str(folder / path)
        raise
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        return open(descriptor, "rb")
    os.close(descriptor)
    return None


async def _fetch(
    store: AsyncStoreClient, listed: ObjectInfo, file: IO[bytes], progress: Progress
) -> ObjectInfo:
    if listed.size <= MAX_SMALL_BYTES:
        # A small object is written here, which is cheaper than handing it to a thread. It may have been
        # replaced by a large one since it was listed.
        data, info = await store.get_with_info(listed.key, length=MAX_SMALL_BYTES)
        if len(data) == info.size:
            file.write(data)
            return info
    return await store.get_into(listed.key, file, progress=progress)


async def get_folder(
    store: AsyncStoreClient, prefix: str, folder: Path, progress: Progress | None = None
) -> Copied:
    """Writes each object under PREFIX/ into the folder, and nowhere else whatever its key.

    The store keeps no modes, so whatever is new is closed to other users.
    """
    prefix, total, found = _folder_prefix(prefix), 0, False
    async for info in store.list(prefix):
        total, found = total + info.size, True
    if not found:
        raise NotFound(f"There is no object whose key starts with {prefix!r}.")
    make_folder(folder)
    transfer, threads = _Transfer(total, progress), ThreadPoolExecutor(_SYNCS_AT_ONCE)
    changed: set[tuple[str, ...]] = set()

    async def get(info: ObjectInfo) -> None:
        *parents, name = parts = info.key[len(prefix) :].split("/")
        if any(part in ("", ".", "..") or "\0" in part for part in parts):
            transfer.copied.skipped.append(f"The key {info.key!r} is not a path inside a folder.")
            return
        try:
            with _descend(folder, parents, make=True) as parent:
                async with replacing(name, parent, PRIVATE, threads) as file:
                    await transfer.one(info.size, lambda told: _fetch(store, info, file, told))
            changed.update(tuple(parents[:depth]) for depth in range(len(parts)))
        except NotFound:
            transfer.copied.skipped.append(f"The object {info.key!r} was deleted meanwhile.")
        except OSError as error:
            if error.errno not in _BAD_PLACE:
                raise
            transfer.copied.skipped.append(f"The key {info.key!r} cannot be a file there: {error.strerror}.")

    def sync_subfolder(names: tuple[str, ...]) -> None:
        with _descend(folder, names) as descriptor:
            sync(descriptor)

    try:
        await transfer.each(store.list(prefix), get)
        await asyncio.to_thread(lambda: list(threads.map(sync_subfolder, changed, buffersize=_AT_ONCE)))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    return transfer.copied


@contextmanager
def _descend(folder: Path, names: Sequence[str], *, make: bool = False) -> Iterator[int]:
    """A descriptor of the subfolder, which is reached through no symbolic link."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in names:
            if make:
                with suppress(FileExistsError):
                    os.mkdir(name, 0o700, dir_fd=descriptor)
            parent = descriptor
            descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            os.close(parent)
        yield descriptor
    finally:
        os.close(descriptor)
