"""A node's directory: its identity, its epoch log, and a folder for its storage node."""

import errno
import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from zlib import crc32

from msgspec import Struct

from sheepgroup.codec import Codec
from sheepgroup.disk import files
from sheepgroup.disk.epoch_log import EMPTY_LOG, EpochLog
from sheepgroup.errors import Damaged, SheepgroupError
from sheepgroup.folders import make_folder, sync_folder

IDENTITY_FILE = "identity"
LOG_FILE = "epochs"
TAIL_FILE = "epochs.tail"
STORE_FOLDER = "store"
ASIDE_PREFIX = "aside-"

_BALLAST = f"{STORE_FOLDER}/ballast"
_MAGIC = b"SHEEPGRP ID "
_NOT_CONTENT = {"lost+found", *(name + files.DRAFT_SUFFIX for name in (IDENTITY_FILE, LOG_FILE, TAIL_FILE))}


class Identity(Struct, frozen=True, array_like=True):
    id: str
    first_name: str
    """Its name until an epoch records one."""


_IDENTITIES = Codec[Identity](Identity)


@contextmanager
def explain_os_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = "Not a directory" if isinstance(error, FileExistsError) else error.strerror
        raise SheepgroupError(f"Cannot use the directory {folder}: {cause}.") from None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps every other writer out. The lock ends with the process, however that ends."""
    with explain_os_errors(folder):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SheepgroupError(f"The directory {folder} is in use by a running node.") from None
        yield
    finally:
        os.close(descriptor)


@contextmanager
def open_node(folder: Path, name: str | None) -> Iterator[tuple[Identity, EpochLog]]:
    """Takes a directory to serve from, and makes a new node of an empty one."""
    with explain_os_errors(folder):
        make_folder(folder)
    with locked(folder):
        with explain_os_errors(folder):
            if is_blank(folder):
                _create(folder, name)
            identity, version = _read_identity(folder)
            file = _open_log_file(folder, writable=True)
            file.drop_cache()
            sync_folder(folder)
            if tail_file := open_tail_file(folder, writable=True):
                tail_file.drop_cache()
            log = EpochLog(file, str(folder / LOG_FILE), tail_file)
            # Migrate only at the first write, so that a refused node can still run its old version.
            log.create_tail_file = lambda: _migrate(folder, identity, version)
            _make_durable(log, folder)
        yield identity, log


def _make_durable(log: EpochLog, folder: Path) -> None:
    """On a copy-on-write file system even writing again needs room, and the store keeps some for that."""
    try:
        log.make_durable()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not (folder / _BALLAST).exists():
            raise
        (folder / _BALLAST).unlink()
        sync_folder(folder / STORE_FOLDER)
        log.make_durable()


def read_identity(folder: Path) -> Identity:
    return _read_identity(folder)[0]


def _read_identity(folder: Path) -> tuple[Identity, int]:
    """Returns the identity and the directory's format version."""
    path = folder / IDENTITY_FILE
    with explain_os_errors(folder):
        if IDENTITY_FILE not in os.listdir(folder):
            if (folder / LOG_FILE).is_file():
                raise Damaged(
                    f"The directory {folder} has an epoch log, but its file {IDENTITY_FILE} is gone. "
                    "Restore that, or make a new node of it with `sheepgroup node reset`."
                )
            raise SheepgroupError(
                f"The directory {folder} is not a Sheepgroup node's; a new node needs an empty directory."
            )
        data = path.read_bytes()
    remedy = "restore it from a backup, or reset the node"
    version = files.check_preamble(data, _MAGIC, str(path), remedy)
    body, checksum = data[files.PREAMBLE_BYTES : -4], data[-4:]
    if not body or checksum != _checksum(body):
        raise Damaged(f"{path} is damaged: its checksum is wrong; {remedy}.")
    return _IDENTITIES.decode(body), version


def read_log(folder: Path) -> EpochLog:
    """The log as it is now, read-only. A daemon may be running on it."""
    with explain_os_errors(folder):
        return EpochLog(
            _open_log_file(folder, writable=False), str(folder / LOG_FILE), open_tail_file(folder)
        )


def open_tail_file(folder: Path, *, writable: bool = False) -> files.RealFile | None:
    """A directory of format 1 has none. One that lies there is from an upgrade that a restore has undone."""
    if not (folder / TAIL_FILE).exists() or _read_identity(folder)[1] < files.FORMAT_VERSION:
        return None
    return files.RealFile(folder / TAIL_FILE, writable=writable)


def reset_node(folder: Path) -> Path | None:
    """Leaves the directory blank, and returns the folder inside it that holds what was there, if anything."""
    with locked(folder), explain_os_errors(folder):
        if is_blank(folder):
            return None
        if not any((folder / name).is_file() for name in (IDENTITY_FILE, LOG_FILE)):
            read_identity(folder)  # Raises: this is not a node's directory.
        aside = make_aside(folder)
        # Move the identity first and the log last. An interrupted reset then leaves a directory that neither
        # starts nor passes for a new node, and can be reset again.
        for name in sorted(_content(folder), key=lambda name: (name != IDENTITY_FILE, name == LOG_FILE)):
            (folder / name).rename(aside / name)
            sync_folder(aside)
            sync_folder(folder)
        return aside


def make_aside(folder: Path) -> Path:
    aside = folder / f"{ASIDE_PREFIX}{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}"
    make_folder(aside)
    return aside


def _content(folder: Path) -> set[str]:
    return {name for name in os.listdir(folder) if not name.startswith(ASIDE_PREFIX)} - _NOT_CONTENT


def is_blank(folder: Path) -> bool:
    """Whether it is empty, or as an interrupted `_create` left it."""
    content, log = _content(folder), folder / LOG_FILE
    if content == {LOG_FILE} and log.stat().st_size == len(EMPTY_LOG):
        return log.read_bytes() == EMPTY_LOG
    return not content


def _create(folder: Path, name: str | None) -> None:
    node_id = os.urandom(16).hex()
    files.write_whole(folder / LOG_FILE, EMPTY_LOG)
    _write_identity(folder, Identity(node_id, name or f"{socket.gethostname()}-{node_id[:4]}"))


def _migrate(folder: Path, identity: Identity, version: int) -> files.RealFile:
    """Gives the directory its tail file.

    The identity gets the new format first. An older version would otherwise open the directory and append to
    the log without updating the tail file.
    """
    if version < files.FORMAT_VERSION:
        (folder / TAIL_FILE).unlink(missing_ok=True)
        sync_folder(folder)
        _write_identity(folder, identity)
    files.write_whole(folder / TAIL_FILE, b"")
    return files.RealFile(folder / TAIL_FILE, writable=True)


def _write_identity(folder: Path, identity: Identity) -> None:
    body = _IDENTITIES.encode(identity)
    files.write_whole(folder / IDENTITY_FILE, files.preamble(_MAGIC) + body + _checksum(body))


def _checksum(body: bytes) -> bytes:
    return crc32(body).to_bytes(4, "little")


def _open_log_file(folder: Path, *, writable: bool) -> files.RealFile:
    try:
        return files.RealFile(folder / LOG_FILE, writable=writable)
    except FileNotFoundError:
        read_identity(folder)
        raise Damaged(f"{folder / LOG_FILE} is gone; {files.HOW_TO_MEND}.") from None
