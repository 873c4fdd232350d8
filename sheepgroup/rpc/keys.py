"""The cluster key file: one key a line, in hex. The first is in use; the others are accepted."""

import hmac
import os
import tempfile
from pathlib import Path

from sheepgroup.errors import Denied, SheepgroupError
from sheepgroup.folders import make_folder, sync_folder
from sheepgroup.secret_files import check_private

KEY_BYTES = 32


def key_path() -> Path:
    if named := os.environ.get("SHEEPGROUP_KEY_FILE"):
        return Path(named)
    try:
        folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    except RuntimeError:
        raise Denied(
            f"The user {os.getuid()} has no home folder in which to look for the cluster key; "
            "name the key in SHEEPGROUP_KEY_FILE."
        ) from None
    return folder / "sheepgroup" / "cluster.key"


def read_keys(path: Path) -> tuple[bytes, ...]:
    try:
        keys = tuple(bytes.fromhex(word) for word in path.read_text("utf-8-sig").split())
        if not keys or any(len(key) != KEY_BYTES for key in keys):
            raise ValueError
        check_private(path)
    except FileNotFoundError:
        raise Denied(
            f"There is no cluster key at {path}: copy it from a node, or name it in SHEEPGROUP_KEY_FILE."
        ) from None
    except OSError as error:
        raise Denied(f"Cannot read the cluster key {path}: {error.strerror}.") from None
    except ValueError:
        raise Denied(
            f"{path} is not a cluster key file: each line must be {2 * KEY_BYTES} hex digits."
        ) from None
    return keys


def write_keys(path: Path, keys: tuple[bytes, ...], *, replace: bool) -> None:
    """Writes the file whole, with mode 0600. Without `replace`, an old one is a `FileExistsError`."""
    try:
        make_folder(path.parent)
        descriptor, draft = tempfile.mkstemp(dir=path.parent)
        try:
            with open(descriptor, "w") as file:
                file.writelines(f"{key.hex()}\n" for key in keys)
                file.flush()
                os.fsync(descriptor)
            (os.replace if replace else os.link)(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
        sync_folder(path.parent)
    except OSError as error:
        if isinstance(error, FileExistsError) and path.exists():
            raise
        raise SheepgroupError(f"Cannot write the cluster key {path}: {error.strerror}.") from None


def new_key() -> bytes:
    return os.urandom(KEY_BYTES)


def ensure_keys(path: Path) -> bool:
    """Makes a key file unless there is one, and says whether it did. Nodes may race to do so."""
    if os.path.exists(path):
        return False
    try:
        write_keys(path, (new_key(),), replace=False)
    except FileExistsError:
        return False
    return True


def derive(key: bytes, purpose: str) -> bytes:
    """A secret for one purpose, which tells nothing of the key or of its other secrets."""
    return hmac.digest(key, f"sheepgroup {purpose}".encode(), "sha256")


def fingerprint(secret: bytes) -> str:
    return derive(secret, "fingerprint")[:4].hex()
