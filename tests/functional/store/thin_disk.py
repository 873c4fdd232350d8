"""A real file system whose syncs can be made to fail, and whose page cache can be lost."""

import subprocess
from contextlib import contextmanager

from sheepgroup.testing import needs

EXT4 = "mkfs.ext4 -q -b 4096 -E lazy_itable_init=0,lazy_journal_init=0"


class ThinDisk:
    """A loop device whose image lies on a tmpfs. Only nodes that are seated on it see the mounts."""

    def __init__(self, folder, namespace, mkfs):
        self._folder = folder
        self._prefix = ["nsenter", f"--mount=/proc/{namespace}/ns/mnt"]
        self._run(
            "mkdir pool disk; mount -t tmpfs -o size=130m,huge=never none pool; truncate -s 128m pool/image;"
            f"{mkfs} pool/image;"
            "fallocate -l 128m pool/image; mount -o loop pool/image disk"
        )

    def _run(self, script):
        subprocess.run([*self._prefix, "sh", "-ec", f'cd "$0"; {script}', self._folder], check=True)

    def seat(self, node):
        node.dir, node.prefix = self._folder / "disk" / node.name, self._prefix

    def fail_syncs(self):
        """Of all that needs a new block. The journal has its blocks, so the file system stays writable."""
        self._run("sync -f disk; fstrim disk; ! cat /dev/zero >pool/junk 2>/dev/null")

    def fill(self):
        """As another program would, down to the last block."""
        for size in ("1M", "4k", "4k"):
            self._run(f"sync -f disk; ! dd if=/dev/zero bs={size} >>disk/junk 2>/dev/null")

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
