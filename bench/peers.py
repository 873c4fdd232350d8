"""What the cases of etcd and of kazoo's recipes share: a member in a process of its own, and its death."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing

from bench.harness import Bench, ms_since
from bench.membership import FAULTS, ROUNDS, pause_at_random
from sheepgroup.testing.cluster_host import Processes

TIMEOUT_S = 3
"""How long a member may be silent: Sheepgroup's default."""


def time_departures(
    bench: Bench, peer: str, member: Sequence[object], watch: Callable[[], Callable[[], object]]
) -> None:
    """`python -m MEMBER…` joins, prints a line, and leaves on SIGTERM.

    `watch` is called once it has joined, and returns a function that waits until two others know it is gone.
    """
    for fault, rounds in ROUNDS.items():
        samples = []
        for _ in range(bench.size(rounds)):
            with closing(Processes()) as processes:
                process = processes.spawn([sys.executable, "-m", *member], stdout=subprocess.PIPE)
                assert process.stdout and process.stdout.readline(), f"The member of {peer} did not start"
                wait_until_gone = watch()
                pause_at_random()
                began = time.monotonic()
                process.send_signal(FAULTS[fault])
                wait_until_gone()
                samples.append(ms_since(began))
        bench.record(f"{fault} to a new membership", peer, samples, "ms", peer=True)
