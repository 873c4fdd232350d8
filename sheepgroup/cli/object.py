"""`sheepgroup object`: put, get, list and delete."""

import os
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from stat import S_ISREG
from typing import IO, Any
lazy import asyncio

import click

from sheepgroup.cli import output
from sheepgroup.cli.options import Noun, Seconds, json_option, node_address, node_option
from sheepgroup.cli.progress import progress_bar
from sheepgroup.errors import InvalidInput, NotFound, SheepgroupError, Unavailable
from sheepgroup.logs import escaped
lazy from sheepgroup.client.runner import run
lazy from sheepgroup.client.store import AsyncStoreClient, StoreClient
lazy from sheepgroup.client.store.atomic_files import replacing, sync
lazy from sheepgroup.client.store.folders import Copied, get_folder, put_folder
lazy from sheepgroup.rpc.store_pb2 import ObjectInfo

_MIN_TIMEOUT_S = 0.1
_timeout_option = click.option(
    "--timeout", type=Seconds(), default=10, show_default=True, help="How long to try without progress."
)
_if_version_option = click.option(
    "--if-version", metavar="VERSION", help="Only if the object has this version."
)


def _with_store[T](timeout: float, work: Callable[[AsyncStoreClient], Awaitable[T]]) -> T:
    address, ended = node_address(), asyncio.Event()

    async def session() -> T:
        try:
            async with AsyncStoreClient(address, timeout=max(timeout, _MIN_TIMEOUT_S)) as store:
                return await work(store)
        finally:
            ended.set()

    def stop(number: int, _: Any) -> None:
        # The exception cancels the work, which removes any partial file. A thread that is reading stdin
        # cannot be cancelled, so it is not waited for.
        stopping.append(number)
        raise KeyboardInterrupt

    stopping: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    try:
        return run(session())
    except KeyboardInterrupt:
        run(asyncio.wait_for(ended.wait(), 10))
        os._exit(128 + stopping[0])


def _info_json(info: ObjectInfo) -> dict[str, Any]:
    time = output.iso_time(info.time_ms)
    return {
        "key": info.key,
        "size": info.size,
        "version": info.version,
        "crc32": f"{info.crc32:08x}",
        "time": time,
    }


def _report_folder(verb: str, copied: Copied, as_json: bool) -> None:
    if as_json:
        output.say_json({"objects": copied.objects, "bytes": copied.size, "skipped": copied.skipped})
    else:
        output.say(f"{verb} {output.count(copied.objects, 'object')}, {output.size(copied.size)}.")
        for sentence in copied.skipped:
            output.say_to_stderr(f"Skipped: {sentence}")
    if copied.skipped:
        raise click.exceptions.Exit(1)


@click.group(cls=Noun)
def object() -> None:
    """Store and fetch objects. A key is any text up to 1,024 bytes."""


@object.command()
@click.argument("key")
@click.argument("file")
@click.option("-r", "--recursive", is_flag=True, help="Store the folder FILE, each file as KEY/its/path.")
@_if_version_option
@click.option("--if-absent", is_flag=True, help="Only if there is no such object.")
@_timeout_option
@json_option
@node_option
def put(
    key: str,
    file: str,
    recursive: bool,
    if_version: str | None,
    if_absent: bool,
    timeout: float,
    as_json: bool,
) -> None:
    """Store FILE under KEY. A FILE of - is standard input."""
    if recursive + if_absent + (if_version is not None) > 1:
        raise InvalidInput("--recursive, --if-version and --if-absent exclude each other.")
    if recursive:
        with progress_bar(file) as update:
            copied = _with_store(timeout, lambda store: put_folder(store, key, Path(file), update))
        return _report_folder("Stored", copied, as_json)
    if file != "-" and os.path.isdir(file):
        raise InvalidInput(f"{file} is a folder; add --recursive to store all that is in it.")
    condition = "" if if_absent else if_version
    with click.open_file(file, "rb") as source, progress_bar(key, wanted=not source.isatty()) as update:
        info = _with_store(
            timeout, lambda store: store.put_from(key, source, if_version=condition, progress=update)
        )
    if as_json:
        return output.say_json(_info_json(info))
    return output.say(f"Stored {escaped(key)}, {output.size(info.size)}, as version {info.version}.")


def _is_special(file: str) -> bool:
    """Raises where the kernel refuses to follow a link, such as another user's in a shared folder."""
    try:
        return not S_ISREG(os.stat(file).st_mode)
    except FileNotFoundError:
        return False


@asynccontextmanager
async def _destination(file: str) -> AsyncIterator[IO[bytes]]:
    if file == "-" or _is_special(file):
        with click.open_file(file, "wb") as stream:
            yield stream
            sync(stream.fileno())
    else:
        parent, name = os.path.split(os.path.realpath(file))
        folder = os.open(parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            async with replacing(name, folder, 0o666) as sink:
                yield sink
            sync(folder)
        except OSError as error:
            raise SheepgroupError(f"Cannot write {file}: {error.strerror}.") from None
        finally:
            os.close(folder)


@object.command()
@click.argument("key")
@click.argument("file", default="-")
@click.option("-r", "--recursive", is_flag=True, help="Fetch all under KEY/ into the folder FILE.")
@click.option("--offset", type=click.IntRange(min=0), default=0, metavar="BYTES", help="Start at this byte.")
@click.option("--length", type=click.IntRange(min=0), metavar="BYTES", help="Fetch at most so many bytes.")
@click.option("--stale", is_flag=True, help="Read whatever copy is at hand, though it may be out of date.")
@_timeout_option
@json_option
@node_option
def get(
    key: str,
    file: str,
    recursive: bool,
    offset: int,
    length: int | None,
    stale: bool,
    timeout: float,
    as_json: bool,
) -> None:
    """Fetch KEY into FILE, which appears whole or not at all. The default, -, is standard output."""
    if file == "-" and (recursive or as_json):
        raise InvalidInput(f"With {'--recursive' if recursive else '--json'}, name where the data should go.")
    if recursive and (offset or length is not None or stale):
        raise InvalidInput("--recursive does not go with --offset, --length or --stale.")
    if recursive:
        with progress_bar(key) as update:
            copied = _with_store(timeout, lambda store: get_folder(store, key, Path(file), update))
        return _report_folder("Fetched", copied, as_json)

    async def fetch(store: AsyncStoreClient) -> ObjectInfo:
        async with _destination(file) as sink:
            return await store.get_into(key, sink, offset=offset, length=length, stale=stale, progress=update)

    with progress_bar(key, wanted=file != "-" or not output.on_terminal()) as update:
        info = _with_store(timeout, fetch)
    if stale:
        output.say_to_stderr(f"This is a stale read of version {info.version}; a later one may exist.")
    return output.say_json(_info_json(info) | {"stale": stale}) if as_json else None


@object.command()
@click.argument("key")
@_timeout_option
@json_option
@node_option
def stat(key: str, timeout: float, as_json: bool) -> None:
    """Show an object's size, version and checksum."""
    described = _info_json(_with_store(timeout, lambda store: store.stat(key)))
    if as_json:
        output.say_json(described)
    else:
        output.say_fields([(name, escaped(str(value))) for name, value in described.items()])


@object.command("list")
@click.argument("prefix", default="")
@click.option("-l", "--long", is_flag=True, help="Show size, time and version before each key.")
@click.option("--after", default="", metavar="KEY", help="Start after this key.")
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="Stop after so many.")
@_timeout_option
@json_option
@node_option
def list_(prefix: str, long: bool, after: str, limit: int | None, timeout: float, as_json: bool) -> None:
    """List the keys that start with PREFIX, one a line."""

    def line(info: ObjectInfo) -> str:
        details = f"{info.size:>12}  {output.iso_time(info.time_ms)}  {info.version}  " if long else ""
        return f"{details}{escaped(info.key)}\n"

    with StoreClient(node_address(), timeout=max(timeout, _MIN_TIMEOUT_S)) as store:
        pages = store.pages(prefix, after=after, limit=limit or sys.maxsize)
        if as_json:
            output.say_json_list(_info_json(info) for page in pages for info in page.objects)
        else:
            for page in pages:
                click.echo("".join(map(line, page.objects)), nl=False)


@object.command()
@click.argument("key")
@_if_version_option
@_timeout_option
@json_option
@node_option
def delete(key: str, if_version: str | None, timeout: float, as_json: bool) -> None:
    """Delete an object. Exits 4 if there is none."""
    _with_store(timeout, lambda store: store.delete(key, if_version=if_version))
    if as_json:
        output.say_json({"key": key, "deleted": True})
    else:
        output.say(f"Deleted {escaped(key)}.")


@object.command()
@click.argument("key")
@_timeout_option
@json_option
@node_option
def locate(key: str, timeout: float, as_json: bool) -> None:
    """Show the nodes on which a key belongs, and what each has. Exits 4 if there is no such object."""
    found = _with_store(timeout, lambda store: store.locate(key))
    exists = found.HasField("object")
    if as_json:
        copies = [{"name": c.name, "id": c.node_id, "role": c.role, "state": c.state} for c in found.copies]
        described = _info_json(found.object) if exists else None
        output.say_json(
            {"key": key, "shard": found.shard, "object": described, "copies": copies, "reason": found.reason}
        )
    else:
        output.say(f"{escaped(key)} belongs to shard {found.shard}.")
        output.say_table(["NODE", "ROLE", "COPY"], [(c.name, c.role, c.state) for c in found.copies])
    if found.reason:
        raise Unavailable(found.reason)
    if not exists:
        raise NotFound(f"There is no object {key!r}.")
