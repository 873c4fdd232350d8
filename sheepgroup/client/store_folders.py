"""Whole folders, in and out, several files at a time."""

import asyncio
import errno
import os
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from sheepgroup.client.store import AsyncStoreClient
from sheepgroup.client.store_rules import MAX_SMALL_BYTES, check_key
from sheepgroup.client.store_streams import Progress
from sheepgroup.errors import InvalidInput, NotFound
from sheepgroup.rpc.store_pb2 import ObjectInfo

_AT_ONCE = 96
_LARGE_AT_ONCE = 2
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
        if not entry.is_file(follow_symlinks=False):
            transfer.copied.skipped.append(f"{entry.path!r} is not a regular file.")
            return
        with open(entry.path, "rb") as file:
            await transfer.one(entry.stat().st_size, lambda told: store.put_from(key, file, progress=told))

    return await transfer.each(entries(), put)


async def get_folder(
    store: AsyncStoreClient, prefix: str, folder: Path, progress: Progress | None = None
) -> Copied:
    """Writes each object under PREFIX/ into the folder, and nowhere else whatever its key."""
    prefix, total, found = _folder_prefix(prefix), 0, False
    async for info in store.list(prefix):
        total, found = total + info.size, True
    if not found:
        raise NotFound(f"There is no object whose key starts with {prefix!r}.")
    folder.mkdir(parents=True, exist_ok=True)
    transfer = _Transfer(total, progress)

    async def get(info: ObjectInfo) -> None:
        *parents, name = parts = info.key[len(prefix) :].split("/")
        if any(part in ("", ".", "..") or "\0" in part for part in parts):
            transfer.copied.skipped.append(f"The key {info.key!r} is not a path inside a folder.")
            return
        try:
            with _descend(folder, parents) as parent, replacing(name, parent) as file:
                await transfer.one(info.size, lambda told: store.get_into(info.key, file, progress=told))
        except NotFound:
            transfer.copied.skipped.append(f"The object {info.key!r} was deleted meanwhile.")
        except OSError as error:
            if error.errno not in _BAD_PLACE:
                raise
            transfer.copied.skipped.append(f"The key {info.key!r} cannot be a file there: {error.strerror}.")

    return await transfer.each(store.list(prefix), get)


@contextmanager
def _descend(folder: Path, names: list[str]) -> Iterator[int]:
    """A descriptor of the subfolder, which is made if need be and reached through no symbolic link."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in names:
            with suppress(FileExistsError):
                os.mkdir(name, dir_fd=descriptor)
            parent = descriptor
            descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            os.close(parent)
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def replacing(name: str, folder: int) -> Iterator[IO[bytes]]:
    """A file that takes the name, in the folder with this descriptor, only once it is whole."""
    partial = f".sheepgroup-{secrets.token_hex(8)}"
    with ExitStack() as undo:
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)
        undo.callback(os.unlink, partial, dir_fd=folder)
        with open(descriptor, "wb") as file:
            with suppress(FileNotFoundError):
                os.fchmod(descriptor, os.stat(name, dir_fd=folder).st_mode & 0o777)
            yield file
        os.rename(partial, name, src_dir_fd=folder, dst_dir_fd=folder)
        undo.pop_all()
