"""A file that holds a key or a password is used only if it is closed to other users."""

import shlex
import stat
from pathlib import Path

from sheepgroup.errors import Denied


def check_private(path: Path) -> None:
    """Raises `Denied`, or `OSError`. The file's group may have it, as with systemd's credentials."""
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & (stat.S_IROTH | stat.S_IWOTH):
        raise Denied(
            f"Other users can {'read' if mode & stat.S_IROTH else 'write'} the secret {path} "
            f"(mode {mode:04o}), so it is not used: run `chmod o= {shlex.quote(str(path))}`, and let in "
            "those who need it as its owner or through its group."
        )
