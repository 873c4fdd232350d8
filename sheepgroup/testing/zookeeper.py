"""Real ZooKeeper servers on loopback, from Debian's `zookeeper` package.

with ZooKeeperServer(folder) as server:
    spec = server.spec("/first-cluster")

To run another version, set SHEEPGROUP_ZOOKEEPER_JARS to a folder with its jars.
"""

import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from sheepgroup.testing.cluster_host import Processes

JAR = Path("/usr/share/java/zookeeper.jar")
EXTRA_JARS = (JAR.with_name("slf4j-simple.jar"), JAR.with_name("netty-codec.jar"))
"""Debian's jar names neither a logger nor all that TLS needs."""
START_TIMEOUT_S = 120.0

SETTINGS: Mapping[str, object] = {
    "clientPortAddress": "127.0.0.1",
    "admin.enableServer": "false",
    "4lw.commands.whitelist": "mntr",
    "tickTime": 100,
    "maxSessionTimeout": 120_000,
    "initLimit": 100,
    "syncLimit": 50,
    "maxClientCnxns": 0,
    "preAllocSize": 1024,
}
QUICK_START = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Xms32m", "-Xmx2g")


def _server_jars() -> list[Path]:
    if not (folder := os.environ.get("SHEEPGROUP_ZOOKEEPER_JARS")):
        return [JAR]
    # A server jar from Debian names the installed jute jar in its manifest, so the right one must come first.
    jars = sorted(Path(folder).absolute().glob("*.jar"), key=lambda jar: ("jute" not in jar.name, jar.name))
    if not jars:
        raise RuntimeError(f"SHEEPGROUP_ZOOKEEPER_JARS is {folder}, which holds no jar.")
    return jars


def installed() -> bool:
    return _server_jars()[0].exists() and shutil.which("java") is not None


class ZooKeeperServer:
    """One server, which keeps its port while it is down. `settings` are lines of zoo.cfg."""

    main_class = "org.apache.zookeeper.server.ZooKeeperServerMain"

    def __init__(
        self,
        folder: Path,
        settings: Mapping[str, object] = frozendict(),
        java_options: tuple[str, ...] = QUICK_START,
    ) -> None:
        self.folder = folder
        self.data = folder / "data"
        self.log = folder / "zookeeper.log"
        self.java_options = java_options
        self._reserved: list[socket.socket] = []
        self._processes = Processes()
        self._process: subprocess.Popen[bytes] | None = None
        self.port = self.reserve_port()
        self.address = f"127.0.0.1:{self.port}"
        self.settings = {**SETTINGS, "dataDir": self.data, "clientPort": self.port, **settings}

    def reserve_port(self) -> int:
        """A port that the kernel gives nobody else, and on which the server may still listen."""
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        self._reserved.append(holder)
        return int(holder.getsockname()[1])

    def spec(self, path: str) -> str:
        """The value of `--driver` for a cluster under `path`."""
        return f"zookeeper:{self.address}{path}"

    def launch(self) -> Self:
        """Starts the process, and does not wait for it."""
        self.data.mkdir(parents=True, exist_ok=True)
        config = self.folder / "zoo.cfg"
        config.write_text("".join(f"{name}={value}\n" for name, value in self.settings.items()))
        command = ["java", *self.java_options, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
        command += ["-cp", ":".join(map(str, [*_server_jars(), *EXTRA_JARS])), self.main_class, str(config)]
        with self.log.open("ab") as log:
            self._process = self._processes.spawn(command, stdout=log, stderr=log)
        return self

    def wait_until_serving(self) -> Self:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not self.role():
            if not self.running or time.monotonic() > deadline:
                raise RuntimeError(f"ZooKeeper did not start at {self.address}:\n{self.log.read_text()}")
            time.sleep(0.03)
        return self

    def start(self) -> Self:
        return self.launch().wait_until_serving()

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def kill(self) -> Self:
        if self._process:
            self._process.kill()
            self._process.wait()
        return self

    def pause(self) -> None:
        """Makes a black hole: connections stay open, and nothing is answered."""
        assert self._process
        self._process.send_signal(signal.SIGSTOP)
        if self.running:
            # Its threads may answer requests until the last of them has taken the signal.
            os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def resume(self) -> None:
        assert self._process
        self._process.send_signal(signal.SIGCONT)

    def wipe(self) -> Self:
        """Kills the server and deletes all that it has stored."""
        self.kill()
        shutil.rmtree(self.data / "version-2")
        return self

    def figures(self) -> dict[str, str]:
        """The answer to `mntr`, such as zk_znode_count; empty unless the server is serving."""
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=2) as connection:
                connection.sendall(b"mntr")
                lines = connection.makefile().read().splitlines()
        except OSError:
            return {}
        return dict(line.split("\t", 1) for line in lines if "\t" in line)

    def role(self) -> str:
        """standalone, leader or follower; empty unless the server is serving."""
        return self.figures().get("zk_server_state", "")

    def close(self) -> None:
        self._processes.close()
        for holder in self._reserved:
            holder.close()

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()


class _EnsembleServer(ZooKeeperServer):
    main_class = "org.apache.zookeeper.server.quorum.QuorumPeerMain"


class ZooKeeperEnsemble:
    """Three servers that elect a leader among them."""

    def __init__(self, folder: Path, settings: Mapping[str, object] = frozendict()) -> None:
        self.servers: list[ZooKeeperServer] = [
            _EnsembleServer(folder / f"server{number}", settings) for number in (1, 2, 3)
        ]
        peers = {
            f"server.{number}": f"127.0.0.1:{server.reserve_port()}:{server.reserve_port()}"
            for number, server in enumerate(self.servers, 1)
        }
        for number, server in enumerate(self.servers, 1):
            server.settings.update(peers)
            server.data.mkdir(parents=True, exist_ok=True)
            (server.data / "myid").write_text(str(number))
        self.address = ",".join(server.address for server in self.servers)

    def spec(self, path: str) -> str:
        return f"zookeeper:{self.address}{path}"

    def start(self) -> Self:
        """Starts the servers that are down, and waits until all serve."""
        for server in self.servers:
            if not server.running:
                server.launch()
        for server in self.servers:
            server.wait_until_serving()
        return self

    def leader(self) -> ZooKeeperServer:
        return next(server for server in self.servers if server.role() == "leader")

    def close(self) -> None:
        for server in self.servers:
            server.close()

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()
