"""A cluster of real `sheepgroup serve` processes, for tests and benchmarks. It does not need pytest.

with Cluster(folder, "knet", store=False) as cluster:
    cluster.start(0, 1).format().stop(0).stop(1)
    assert cluster.start(0).info().missing == ["n1"]
"""

import json
import os
import signal
import subprocess
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol, Self

from sheepgroup.client import AsyncClient, Client
from sheepgroup.client.store import StoreClient
from sheepgroup.rpc.credentials import Credentials
from sheepgroup.rpc.group_pb2 import Epoch
from sheepgroup.rpc.keys import ensure_keys, read_keys
from sheepgroup.testing.cluster_host import (
    PATIENCE_S,
    Ports,
    Processes,
    families,
    kill_all,
    signal_all,
    wait_until,
)
from sheepgroup.testing.cluster_node import SHEEPGROUP, Info, Node, names
from sheepgroup.testing.zookeeper import ZooKeeperServer

__all__ = ["DRIVERS", "SHEEPGROUP", "Cluster", "Info", "Node", "names", "wait_until"]

DRIVERS = ("local", "zookeeper", "knet")
TRACEBACK = "Traceback (most recent call last)"


class Servers(Protocol):
    def spec(self, path: str) -> str: ...


class Cluster:
    """Nodes are known by number, and made when first named. Steps return the cluster, so that they chain.

    `driver` is one of `DRIVERS`, or a whole driver spec. Without `zookeeper`, that driver gets a server of
    its own. The other options are attributes, which may be changed before a start.

    `attach` is the command of your own storage node. It starts beside each node, in a working directory that
    is its own, with the node's address and the key in its environment, and it shares the node's fate.
    """

    def __init__(
        self,
        folder: Path,
        driver: str = "local",
        *,
        store: bool = True,
        timeout_s: float | None = None,
        args: Sequence[object] = (),
        config: str = "",
        attach: Sequence[object] = (),
        zookeeper: Servers | None = None,
    ) -> None:
        self.folder = folder
        self.driver = driver.partition(":")[0]
        self.store = store
        self.timeout_s = timeout_s
        self.args = args
        self.config = config
        self.attach = attach
        self.nodes: dict[int, Node] = {}
        self.key_file = folder / "cluster.key"
        ensure_keys(self.key_file)
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("SHEEPGROUP_")}
        self.env["SHEEPGROUP_KEY_FILE"] = str(self.key_file)
        self._clients: dict[int, Client] = {}
        self._store_clients: dict[int, StoreClient] = {}
        with ExitStack() as resources:
            self.spec = {"local": f"local:{folder / 'ring'}", "knet": None}.get(driver, driver)
            if driver == "zookeeper":
                zookeeper = zookeeper or resources.enter_context(ZooKeeperServer(folder / "zookeeper"))
                self.spec = zookeeper.spec(f"/test-{uuid.uuid4().hex}")
            self.ports = Ports()
            resources.callback(self.ports.close)
            self._processes = Processes()
            resources.callback(self._processes.close)
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Kills every process that the cluster has started. Directories and logs stay."""
        with self._resources:
            for number in self.nodes:
                self._close_clients(number)

    def __getitem__(self, number: int) -> Node:
        if number not in self.nodes:
            name = f"n{number}"
            port = self.ports.reserve()
            self.nodes[number] = Node(name, self.folder / name, port, self.folder / f"{name}.log")
        return self.nodes[number]

    @property
    def up(self) -> list[int]:
        """The nodes that should be running: started, and since then not stopped, killed or frozen."""
        return sorted(number for number, node in self.nodes.items() if node.process and not node.frozen)

    # Steps

    def launch(self, *numbers: int) -> Self:
        """Starts the processes, and waits for nothing."""
        for node in [self[number] for number in numbers]:
            assert not node.alive, f"{node.name} is up already"
            with node.log_file.open("ab") as log:
                node.log_start = log.tell()
                options = {"stdout": log, "stderr": log, "env": self.env | node.env}
                node.process = self._processes.spawn(self._serve_command(node), **options)
                if self.attach:
                    node.attached_dir.mkdir(exist_ok=True)
                    options["env"] = self.env | node.env | {"SHEEPGROUP_NODE": node.address}
                    command = [*node.prefix, *self.attach]
                    node.attached = self._processes.spawn(command, cwd=node.attached_dir, **options)
            node.frozen = False
        return self

    def start(self, *numbers: int) -> Self:
        """Starts nodes together, and waits until they and the others have admitted each other."""
        return self.launch(*numbers).settle()

    def format(self, copies: int = 0) -> Self:
        self.client().format(copies=copies)
        return self.wait_running()

    def stop(self, *numbers: int) -> Self:
        """SIGTERM, which must end each node with status 0."""
        signal_all([self[number].pid for number in numbers], signal.SIGTERM)
        return self._ended_well(numbers)

    def kill(self, *numbers: int) -> Self:
        """SIGKILL, to daemons and storage nodes at one instant. Like `stop`, it waits for no new epoch."""
        kill_all(self.pids(*numbers))
        for number in numbers:
            self.wait_exit(number)
        return self

    def crash(self) -> Self:
        """A power cut: all nodes die at one instant."""
        return self.kill(*(number for number, node in self.nodes.items() if node.process))

    def freeze(self, *numbers: int) -> Self:
        return self._set_frozen(numbers, True)

    def thaw(self, *numbers: int) -> Self:
        return self._set_frozen(numbers, False)

    def shutdown(self) -> Self:
        self.client().shutdown()
        return self._ended_well(self.up)

    def recover(self) -> Self:
        """`cluster recover --force`"""
        self.client().recover(force=True)
        return self.wait_running()

    # Waiting

    def settle(self, *numbers: int) -> Self:
        """Waits until these nodes, by default all that are up, see just each other and agree on a status."""
        self._wait_for_all(numbers, "settle", self._settled)
        return self

    def wait_running(self, *numbers: int) -> Self:
        """Waits until these nodes, by default all that are up, run one epoch of just themselves."""

        def running(infos: list[Info], expected: list[str]) -> bool:
            return self._settled(infos, expected) and infos[0].status == "running"

        self._wait_for_all(numbers, "run", running)
        return self

    def wait_status(self, status: str, *numbers: int) -> Self:
        self._wait_for_all(numbers, f"say {status}", lambda infos, _: {i.status for i in infos} == {status})
        return self

    def wait_info(self, number: int, condition: Callable[[Info], object]) -> Info:
        return self._wait_for_all([number], "meet a condition", lambda infos, _: condition(infos[0]))[0]

    def wait_log(self, number: int, text: str) -> Self:
        node = self[number]
        wait_until(lambda: text in node.log(latest_run=True), f"{text!r} in the log of {node.name}")
        return self

    def wait_exit(self, number: int) -> int:
        """Waits until a node has ended, and returns its exit status."""
        node = self[number]
        assert node.process, f"{node.name} was not started"
        status = node.process.wait(PATIENCE_S)
        if node.attached:
            node.attached.wait(PATIENCE_S)
        node.process = node.attached = None
        self._close_clients(number)
        return status

    # Looking

    def info(self, number: int | None = None) -> Info:
        return Info.of(self.client(number).info())

    def history(self, number: int | None = None) -> list[Epoch]:
        """The node's epoch log: one record for each activation."""
        return self.client(number).epochs()

    def pids(self, *numbers: int) -> list[int]:
        """The ids of these nodes' daemons, and then those of their storage nodes."""
        nodes = [self[number] for number in numbers]
        return families(*filter(None, [node.process for node in nodes] + [node.attached for node in nodes]))

    def logs(self) -> str:
        return "".join(f"--- {node.log_file}\n{node.log()}" for _, node in sorted(self.nodes.items()))

    def check_logs(self) -> None:
        guilty = [node.name for node in self.nodes.values() if TRACEBACK in node.log()]
        assert not guilty, f"There is a traceback in the log of {', '.join(guilty)}"

    # Clients and commands; each goes to the first node that is up, unless another is named.

    def credentials(self) -> Credentials:
        return Credentials.issue(read_keys(self.key_file))

    def client(self, number: int | None = None) -> Client:
        """A shared client, which the cluster closes when the node ends."""
        number = self._chosen(number)
        if number not in self._clients:
            self._clients[number] = self.new_client(number)
        return self._clients[number]

    def objects(self, number: int | None = None) -> StoreClient:
        """As `client`, for the built-in store."""
        number = self._chosen(number)
        if number not in self._store_clients:
            self._store_clients[number] = StoreClient(self[number].address, self.credentials())
        return self._store_clients[number]

    def new_client(self, number: int | None = None) -> Client:
        """A client that the caller closes."""
        return Client(self[self._chosen(number)].address, credentials=self.credentials())

    def async_client(self, number: int | None = None) -> AsyncClient:
        """A client for `async with`."""
        return AsyncClient(self[self._chosen(number)].address, credentials=self.credentials())

    def spawn(
        self,
        *args: object,
        node: int | None = None,
        env: Mapping[str, str] = frozendict(),
        program: Sequence[object] = SHEEPGROUP,
        **options: Any,
    ) -> subprocess.Popen[Any]:
        """Starts `sheepgroup ARGS`, or another program, with the key and the node in its environment.

        `options` go to `Popen`; by default both outputs are pipes of text.
        """
        target = self[self._chosen(node)]
        return self._processes.spawn(
            [*target.prefix, *program, *args],
            env={**self.env, "SHEEPGROUP_NODE": target.address, **env},
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options},
        )

    def run(
        self, *args: object, status: int | None = 0, input: str | bytes | None = None, **options: Any
    ) -> subprocess.CompletedProcess[Any]:
        """As `spawn`, to the end. It must exit with `status`, unless that is None, and show no traceback."""
        process = self.spawn(*args, stdin=subprocess.PIPE, **options)
        output, errors = process.communicate(input, PATIENCE_S)
        story = f"{list(map(str, args))} exited with {process.returncode}:\n{output!s:.2000}\n{errors!s}"
        assert status in (None, process.returncode) and TRACEBACK not in str(errors), story
        return subprocess.CompletedProcess(process.args, process.returncode, output, errors)

    def json(self, *args: object, **options: Any) -> Any:
        """What `sheepgroup ARGS --json` prints."""
        return json.loads(self.run(*args, "--json", **options).stdout)

    def _close_clients(self, number: int) -> None:
        for client in (self._clients.pop(number, None), self._store_clients.pop(number, None)):
            if client:
                client.close()

    def _chosen(self, number: int | None) -> int:
        return min(self.up, default=0) if number is None else number

    def _serve_command(self, node: Node) -> list[object]:
        spec = node.spec or self.spec or "knet:" + ",".join(peer.address for peer in self.nodes.values())
        args = [*self.args, *node.args, *(["--attach"] if self.attach else [])]
        if not (self.store if node.store is None else node.store) and "--attach" not in args:
            args.append("--no-store")
        if self.timeout_s is not None:
            args = ["--timeout", self.timeout_s, *args]
        if config := node.config or self.config:
            node.config_file.write_text(config)
            args += ["--config", node.config_file]
        where = ["--dir", node.dir, "--listen", node.address, "--driver", spec, "--name", node.name]
        return [*node.prefix, *node.program, "serve", *where, *args]

    def _set_frozen(self, numbers: Sequence[int], frozen: bool) -> Self:
        signal_all(self.pids(*numbers), signal.SIGSTOP if frozen else signal.SIGCONT)
        for number in numbers:
            self[number].frozen = frozen
        return self

    def _ended_well(self, numbers: Sequence[int]) -> Self:
        for number in numbers:
            status = self.wait_exit(number)
            assert status == 0, f"{self[number].name} exited with status {status}"
        return self

    @staticmethod
    def _settled(infos: list[Info], expected: list[str]) -> bool:
        first = infos[0]
        if any(
            (info.status, info.term, info.present) != (first.status, first.term, expected) for info in infos
        ):
            return False
        if first.status == "waiting":
            return all(info.missing for info in infos)
        return first.status == "unformatted" or (first.status == "running" and first.members == expected)

    def _wait_for_all(
        self, numbers: Sequence[int], verb: str, condition: Callable[[list[Info], list[str]], object]
    ) -> list[Info]:
        nodes = {number: self[number] for number in numbers or self.up}
        assert nodes, "No node is up"
        expected = names(nodes.values())
        seen: dict[str, Info] = {}

        def poll() -> list[Info] | None:
            for node in nodes.values():
                assert node.alive, f"{node.name} has ended:\n{node.log(latest_run=True)[-2000:]}"
            for number, node in nodes.items():
                seen[node.name] = self.info(number)
            infos = list(seen.values())
            return infos if condition(infos, expected) else None

        def story() -> str:
            lines = (f"\n{name}: {seen.get(name, 'no answer')}" for name in expected)
            return f"{', '.join(expected)} to {verb}{''.join(lines)}"

        return wait_until(poll, story)
