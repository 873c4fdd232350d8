"""Closes a node's files to other users, if an earlier release or a restore has left them open."""

from contextlib import suppress
from pathlib import Path

from sheepgroup.disk.directory import ASIDE_PREFIX, IDENTITY_FILE, LOG_FILE, STORE_FOLDER, read_identity
from sheepgroup.errors import SheepgroupError
from sheepgroup.folders import close_to_others, is_open_to_others

_OURS = (IDENTITY_FILE, LOG_FILE, STORE_FOLDER, ASIDE_PREFIX)


def close_node_files(folder: Path) -> None:
    """The directory itself keeps its mode, as does whatever its owner has put there."""
    try:
        read_identity(folder)
    except SheepgroupError:
        return  # It is empty, or will be refused.
    for path in folder.iterdir():
        if path.name.startswith(_OURS):
            _close_tree(path)


def _close_tree(path: Path) -> None:
    """Skips closed folders, which may hold millions of files; so a folder is closed after its content."""
    with suppress(OSError):
        for inner in path.iterdir():
            # The store's anchor is empty, and a change of its ctime would make the store look copied.
            if not inner.is_symlink() and not inner.name.startswith("anchor-") and is_open_to_others(inner):
                _close_tree(inner)
    close_to_others(path)
