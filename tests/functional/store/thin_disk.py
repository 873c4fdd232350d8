"""A real file system whose syncs can be made to fail, and whose page cache can be lost."""

import subprocess
import sys
from contextlib import contextmanager

from sheepgroup.testing import needs

EXT4 = "mkfs.ext4 -q -b 4096 -E lazy_itable_init=0,lazy_journal_init=0"
_TAKE_ALL_ROOM = """
import os, select, sys
junk, was_full = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT), False
while not select.select([sys.stdin], [], [], 0.002)[0]:
    size = os.fstatvfs(junk).f_bfree * 4096
    while size >= 4096:
        try:
            os.posix_fallocate(junk, os.fstat(junk).st_size, size)
        except OSError:
            size //= 2
    if not was_full:
        was_full = True
        print(flush=True)
os.unlink(sys.argv[1])
"""
# Of the blocks that files own and have never written. Trimming leaves those alone.
_PUNCH_UNWRITTEN = """
find disk -type f -exec filefrag -v -b4096 {} + | awk -F '[:.]+' '/unwritten/ {print $4, $6}' |
while read -r first count; do fallocate -p -o $((first * 4096)) -l $((count * 4096)) pool/image; done
"""


class ThinDisk:
    """A loop device whose image lies on a tmpfs. Only nodes that are seated on it see the mounts."""

    def __init__(self, folder, namespace, mkfs):
        self._folder = folder
        self._prefix = ["nsenter", f"--mount=/proc/{namespace}/ns/mnt"]
        self._run(
            "mkdir pool disk; mount -t tmpfs -o size=146m,huge=never none pool; truncate -s 144m pool/image;"
            f"{mkfs} pool/image;"
            "fallocate -l 144m pool/image; mount -o loop pool/image disk"
        )

    def _run(self, script):
        subprocess.run([*self._prefix, "sh", "-ec", f'cd "$0"; {script}', self._folder], check=True)

    def seat(self, node):
        node.dir, node.prefix = self._folder / "disk" / node.name, self._prefix

    def fail_syncs(self):
        """Of all that needs a new block. The journal has its blocks, so the file system stays writable."""
        self._run(f"sync -f disk; fstrim disk; {_PUNCH_UNWRITTEN} ! cat /dev/zero >pool/junk 2>/dev/null")

    def fill(self):
        """As another program would, down to the last block."""
        for size in ("1M", "4k", "4k"):
            self._run(f"sync -f disk; ! dd if=/dev/zero bs={size} >>disk/junk 2>/dev/null")

    @contextmanager
    def kept_full(self):
        """Another program fills the disk at once, and takes whatever is freed until the block ends."""
        command = [*self._prefix, sys.executable, "-c", _TAKE_ALL_ROOM, self._folder / "disk" / "junk"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
            assert program.stdout.readline()
            yield
            assert program.poll() is None

    def mend(self):
        self._run("rm pool/junk")

    def lose_cache(self):
        """No process may be using the disk."""
        self._run("umount disk; mount -o loop pool/image disk")


@contextmanager
def thin_disk(folder, mkfs=EXT4):
    needs.namespaces()
    needs.program("mkfs.ext4", "e2fsprogs")
    needs.require(subprocess.run(["losetup", "-f"], capture_output=True).stdout, "needs a loop device")
    # The mounts end with the last process in the namespace, and this one ends when its input closes.
    command = ["unshare", "--mount", "sh", "-c", "echo; read -r line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
        keeper.stdout.readline()
        yield ThinDisk(folder, keeper.pid, mkfs)
