"""The node's directory under systemd: its default, and two ways in which an empty one is a mistake."""

import os
import re
from contextlib import suppress
from pathlib import Path

from sheepgroup.disk.directory import IDENTITY_FILE
from sheepgroup.errors import InvalidInput, SheepgroupError


def state_directory() -> str:
    """The unit's first `StateDirectory=`; empty if systemd has given none."""
    return os.environ.get("STATE_DIRECTORY", "").partition(":")[0]


def check_mounted(folder: str) -> None:
    """A unit cannot depend on a mount that only the configuration file names. It retries this instead."""
    if not state_directory() or _holds_node(folder):
        return
    path = Path(os.path.realpath(folder))
    for point in _mount_points("/etc/fstab") - _mount_points("/proc/self/mounts"):
        if path.is_relative_to(point):
            raise SheepgroupError(
                f"The directory {folder} is on {point}, which /etc/fstab lists but is not mounted yet. "
                "Mount it; a start without it would make a new, empty node."
            )


def check_nothing_left_behind(folder: str) -> None:
    """For a `dir` from the file. The unit of 0.1.1 overrode that, so its node is in the state directory."""
    if (state := state_directory()) and _holds_node(state) and not _holds_node(folder):
        raise InvalidInput(
            f"The configuration file's dir, {folder}, holds no node, but {state} does. "
            "To go on with that node, take `dir` out of the file, or move the node there."
        )


def _holds_node(folder: str) -> bool:
    return os.path.exists(Path(folder, IDENTITY_FILE))


def _mount_points(table: str) -> set[Path]:
    points = set()
    with suppress(OSError):
        for fields in map(bytes.split, Path(table).read_bytes().splitlines()):
            if len(fields) > 1 and not fields[0].startswith(b"#") and fields[1].startswith(b"/"):
                # A space in a path is written as \040.
                point = re.sub(rb"\\([0-3][0-7]{2})", lambda code: bytes([int(code[1], 8)]), fields[1])
                points.add(Path(os.path.realpath(os.fsdecode(point))))
    return points - {Path("/")}
