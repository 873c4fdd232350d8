"""`sheepgroup dev`"""

import itertools
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import click

from sheepgroup.cli.guardian import die_with_parent
from sheepgroup.cli.options import PATH
from sheepgroup.cli.output import say, say_prose, say_table
from sheepgroup.errors import InvalidInput, SheepgroupError, Unavailable
from sheepgroup.folders import PRIVATE_UMASK, close_to_others
from sheepgroup.rpc import group_pb2
from sheepgroup.rpc.address import DEFAULT_ADDRESS, check_free, join_address, split_address
from sheepgroup.rpc.keys import ensure_keys, key_path, read_keys
lazy from sheepgroup.client import Client
lazy from sheepgroup.disk.directory import read_identity
lazy from sheepgroup.rpc.credentials import Credentials

_MAX_NODES = 32
_START_TIMEOUT_S = 120
_STOP_TIMEOUT_S = 15
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


@dataclass
class _Node:
    name: str
    address: str
    folder: Path
    log: Path
    arguments: list[str]
    process: subprocess.Popen[bytes]


@click.command()
@click.option("--nodes", type=click.IntRange(1, _MAX_NODES), default=3, metavar="N", help="Default: 3.")
@click.option(
    "--dir", "folder", type=PATH, metavar="DIR", help="Keep the data here. Default: delete it at exit."
)
@click.option(
    "--listen",
    default=DEFAULT_ADDRESS,
    metavar="HOST:PORT",
    help=f"The first node's address; the others take the next free ports. Default: {DEFAULT_ADDRESS}.",
)
def dev(nodes: int, folder: Path | None, listen: str) -> int:
    """Run a formatted cluster on this machine, until Ctrl-C."""
    os.umask(PRIVATE_UMASK)
    addresses = _free_addresses(listen)
    first_address = next(addresses)
    ensure_keys(key_path())
    read_keys(key_path())
    # Blocked before any thread exists, so that a signal is taken only where the code asks for it.
    signal.pthread_sigmask(signal.SIG_BLOCK, {*_STOP_SIGNALS, signal.SIGCHLD})
    with ExitStack() as stack:
        home = folder or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sheepgroup-")))
        home = home.absolute()
        _prepare_logs(home / "logs")
        # A cluster that has run here waits for all its nodes, whatever --nodes says.
        numbers = [n for n in range(_MAX_NODES) if n < nodes or (home / f"n{n}").is_dir()]
        started: list[_Node] = []
        stack.callback(_stop, started)
        for number, address in zip(numbers, itertools.chain([first_address], addresses), strict=False):
            started.append(_start(home, f"n{number}", address))
        if not _bring_up(started):
            return 0
        _introduce(started, home, temporary=folder is None)
        return _watch_nodes(started)


def _prepare_logs(folder: Path) -> None:
    """Closes the logs of earlier runs to other users, and their folder unless it holds something else."""
    folder.mkdir(parents=True, exist_ok=True)
    logs = {folder / f"n{number}.log" for number in range(_MAX_NODES)}
    for log in logs:
        close_to_others(log)
    if logs.issuperset(folder.iterdir()):
        close_to_others(folder)


def _free_addresses(first: str) -> Iterator[str]:
    host, first_port = split_address(first)
    if not first_port:
        raise InvalidInput("The first node needs a port other than 0.")
    for port in range(first_port, 65536):
        try:
            check_free(host, port, despite_old_connections=port == first_port)
        except OSError as error:
            if port == first_port:
                raise SheepgroupError(f"Cannot listen on {first}: {error.strerror}; try --listen.") from None
        else:
            yield join_address(host, port)
    raise SheepgroupError(f"There are too few free ports after {first}.")


def _start(home: Path, name: str, address: str) -> _Node:
    def prepare() -> None:
        die_with_parent(signal.SIGTERM)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    assert "grpc" not in sys.modules, "a child forked beside gRPC's threads may die before `prepare` ends"
    arguments = ["serve", "--dir", str(home / name), "--name", name, "--listen", address]
    arguments += ["--driver", f"local:{home / 'ring'}"]
    log = home / "logs" / f"{name}.log"
    with log.open("ab") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", "sheepgroup", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
            preexec_fn=prepare,  # noqa: PLW1509
        )
    return _Node(name, address, home / name, log, arguments, process)


def _bring_up(nodes: list[_Node]) -> bool:
    """Formats a new cluster, and waits until all nodes serve. False if a signal came first."""
    credentials = Credentials.issue(read_keys(key_path()))
    deadline, reason = time.monotonic() + _START_TIMEOUT_S, "No node has answered."
    with ExitStack() as stack:
        clients = [stack.enter_context(Client(node.address, credentials)) for node in nodes]
        while not signal.sigtimedwait(_STOP_SIGNALS, 0.05):
            for node in nodes:
                if node.process.poll() is not None:
                    raise SheepgroupError(f"{node.name} did not start: {_last_words(node)}")
            if time.monotonic() > deadline:
                raise SheepgroupError(f"The cluster did not start in {_START_TIMEOUT_S} s. {reason}")
            with suppress(Unavailable):
                infos = [client.info() for client in clients]
                reason = infos[0].reason
                if all(len(info.present) >= len(nodes) for info in infos):
                    statuses = {info.status for info in infos}
                    if statuses == {group_pb2.STATUS_RUNNING}:
                        return True
                    if statuses == {group_pb2.STATUS_UNFORMATTED}:
                        clients[0].format()
    return False


def _last_words(node: _Node) -> str:
    return node.log.read_text(errors="replace").strip().rpartition("\n")[2]


def _introduce(nodes: list[_Node], home: Path, *, temporary: bool) -> None:
    say_prose(f"The cluster is running in {home}{', which is deleted at exit' if temporary else ''}.")
    say()
    say_table(("NODE", "ADDRESS", "PID", "LOG"), ((n.name, n.address, n.process.pid, n.log) for n in nodes))
    say()
    say("Ctrl-C stops it. In another terminal, try:")
    if nodes[0].address != DEFAULT_ADDRESS:
        say(f"  export SHEEPGROUP_NODE={shlex.quote(nodes[0].address)}")
    if os.environ.get("SHEEPGROUP_KEY_FILE"):
        say(f"  export SHEEPGROUP_KEY_FILE={shlex.quote(str(key_path().absolute()))}")
    say("  sheepgroup cluster info")
    say("  echo hello | sheepgroup object put greeting -")
    say(f"  kill -9 {nodes[-1].process.pid}; sheepgroup epoch list")


def _watch_nodes(nodes: list[_Node]) -> int:
    running = list(nodes)
    while running and signal.sigwait({*_STOP_SIGNALS, signal.SIGCHLD}) == signal.SIGCHLD:
        for node in [node for node in running if node.process.poll() is not None]:
            running.remove(node)
            status = node.process.returncode
            how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            say(f"{node.name} {how}. To start it again: sheepgroup {shlex.join(node.arguments)}")
    return int(not running and any(node.process.returncode for node in nodes))


def _stop(nodes: list[_Node]) -> None:
    """Stops the cluster as one, so that it makes no new epoch; a node that does not hear gets a signal."""
    alive = [node for node in nodes if node.process.poll() is None]
    for node in alive[:1]:
        with suppress(SheepgroupError), Client(node.address, timeout=2) as client:
            # Some other node may have won the port, and is not ours to stop.
            if client.info().node.id == read_identity(node.folder).id:
                client.shutdown()
    for node in alive:
        node.process.terminate()
    deadline = time.monotonic() + _STOP_TIMEOUT_S
    for node in alive:
        try:
            node.process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            os.killpg(node.process.pid, signal.SIGKILL)
            node.process.wait()
