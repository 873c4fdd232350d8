"""Sheepdog on its local driver, which has no encryption and does not notice a silent node."""

import os
import shutil
import subprocess
import time
from contextlib import ExitStack, closing
from pathlib import Path

from bench.harness import Bench, case, ms_since
from bench.membership import FAULTS, KILL_TO_DISK, pause_at_random, watch_closely
from sheepgroup.testing.cluster_host import Ports, Processes, wait_until

SETTING = "SHEEPDOG_PROGRAMS"
LOCKS = Path("/tmp/sheepdog_locks")
"""Every `sheep` on the local driver empties this folder when it starts."""
ROUNDS = {"SIGKILL": 60, "SIGTERM": 12}
"""Its times after a kill range over 40 ms, so a steady median takes many rounds."""


def ms_to_lose(programs: Path, folder: Path, victim: int, fault: str) -> float:
    """Until both survivors have the file of epoch 2, which they rename into place once it is synced."""

    def dog(port: int, *words: str) -> str:
        command = [programs / "dog", *words, "--address", "127.0.0.1", "--port", str(port)]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True).stdout

    def wait_for_epoch(numbers: list[int], epoch: int) -> None:
        files = [folder / f"{number}/epoch/{epoch:08}" for number in numbers]
        watch_closely(lambda: all(map(Path.exists, files)), f"Sheepdog's epoch {epoch}")

    with ExitStack() as stack:
        stack.callback(shutil.rmtree, LOCKS, ignore_errors=True)
        ports, processes = stack.enter_context(closing(Ports())), stack.enter_context(closing(Processes()))
        flock = []
        for number in range(3):
            port = ports.reserve()
            options = f"-f -l dst=stdout -b 127.0.0.1 -y 127.0.0.1 -p {port} -z {number}".split()
            command = [programs / "sheep", *options, "-c", f"local:{folder / 'ring'}", folder / str(number)]
            flock.append(processes.spawn(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
            wait_until(
                lambda p=port: dog(p, "node", "list", "--raw").count("\n") == len(flock), "sheep to join"
            )
        dog(port, "cluster", "format", "--copies", "3")
        wait_for_epoch([0, 1, 2], 1)
        pause_at_random()
        began = time.monotonic()
        flock[victim].send_signal(FAULTS[fault])
        flock[victim].wait()  # Sheepdog takes a zombie for a live node.
        wait_for_epoch([number for number in range(3) if number != victim], 2)
        return ms_since(began)


@case
def peer_sheepdog(bench: Bench) -> None:
    """A node of three is killed or stopped."""
    programs = Path(os.environ.get(SETTING, ""))
    found = SETTING in os.environ and all((programs / name).is_file() for name in ("sheep", "dog"))
    if not bench.has(found, "Sheepdog", f"set {SETTING} to the folder that holds `sheep` and `dog`"):
        return
    if not bench.has(not LOCKS.exists(), "Sheepdog", f"another may be using {LOCKS}; if not, remove it"):
        return
    for fault, rounds in ROUNDS.items():
        samples = []
        for turn in range(bench.size(rounds)):
            with bench.folder() as folder:
                samples.append(ms_to_lose(programs.absolute(), folder, turn % 3, fault))
        bench.record(f"{fault} to a new membership", "Sheepdog", samples, "ms", peer=True)
        if fault == "SIGKILL":
            bench.record(KILL_TO_DISK, "Sheepdog", samples, "ms", peer=True)
