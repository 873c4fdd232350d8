"""Three nodes store a file, lose a node, lose their power, and gather again.

Every step is a real `sheepgroup` command. The nodes, their key and their data live in a temporary folder,
on free ports, and are gone at the end.
"""

import hashlib
import random
import shlex
import signal
import sys
import tempfile
import time
from pathlib import Path

import click

from sheepgroup.testing.cluster import Cluster


def chapter(title: str) -> None:
    if sys.stdout.isatty():
        time.sleep(1.5)  # Time to read the last one.
    click.secho(f"\n== {title}", bold=True, fg="cyan")


def show(command: str) -> None:
    click.echo(click.style("$ ", fg="green") + click.style(command, bold=True))


def run(cluster: Cluster, command: str, node: int | None = None) -> None:
    where = "" if node is None else f" --node {cluster[node].address}"
    show(f"sheepgroup {command}{where}")
    cluster.run(*shlex.split(command + where), cwd=cluster.folder, stdout=None, stderr=None)


def serve(cluster: Cluster, *numbers: int) -> None:
    for node in (cluster[number] for number in numbers):
        where = f"--dir {node.name} --name {node.name} --listen {node.address}"
        show(f"sheepgroup serve {where} --driver local:ring &")
    cluster.start(*numbers)


def checksum(path: Path) -> str:
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    click.echo(f"{path.name}: sha256 {digest}")
    return digest


def tell_the_story(cluster: Cluster) -> None:
    chapter("Three nodes start, and become a cluster that keeps three copies")
    serve(cluster, 0, 1, 2)
    run(cluster, "cluster format --copies 3")
    cluster.wait_running()

    chapter("Store a file")
    original = cluster.folder / "flock.bin"
    original.write_bytes(random.randbytes(1 << 20))
    run(cluster, "object put flock flock.bin")
    stored = checksum(original)

    chapter("Lose a node: the others agree on a new epoch, and go on")
    show(f"kill -KILL {cluster[2].pid}    # n2")
    cluster.kill(2).wait_running()
    run(cluster, "cluster info")

    chapter("Cut the power")
    show(f"kill -KILL {cluster[0].pid} {cluster[1].pid}    # n0 and n1, at one instant")
    cluster.crash()

    chapter("Two of three come back, and still the cluster waits: n1 may have run on without them")
    serve(cluster, 2, 0)
    run(cluster, "cluster info")

    chapter("The last epoch is gathered, and the cluster starts by itself")
    serve(cluster, 1)
    run(cluster, "cluster wait")

    chapter("Read the file back, through the node that died first")
    run(cluster, "object get flock back.bin", node=2)
    if checksum(cluster.folder / "back.bin") != stored:
        sys.exit("The file that came back is not the one that was stored.")

    chapter("Every node tells the same history")
    run(cluster, "epoch list")
    if not cluster.history(0) == cluster.history(1) == cluster.history(2):
        sys.exit("The nodes' histories differ.")
    run(cluster, "cluster shutdown")
    for number in cluster.up:
        cluster.wait_exit(number)
    click.secho("\nThe file survived. For a cluster to play with: sheepgroup dev", bold=True, fg="green")


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="sheepgroup-demo-") as folder, Cluster(Path(folder)) as cluster:
        try:
            tell_the_story(cluster)
        except AssertionError as failure:
            sys.exit(f"{cluster.logs()}\nThe demo failed. {failure}")


if __name__ == "__main__":
    main()
