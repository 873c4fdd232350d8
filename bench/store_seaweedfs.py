"""SeaweedFS to compare with: a master, three volume servers and a filer, on loopback.

Objects go by name through the filer, with three copies and `fsync=true`, over HTTP without TLS.
"""

import asyncio
import http.client
import os
import shutil
import subprocess
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO

from sheepgroup.testing.cluster_host import Ports, Processes, wait_until

INSTALL = "micromamba create -p DIR -c conda-forge seaweedfs; then set SHEEPGROUP_WEED=DIR/bin/weed"
IN_FLIGHT = 32
_HOST = "127.0.0.1"


def program() -> str | None:
    return shutil.which(os.environ.get("SHEEPGROUP_WEED", "weed"))


class Filer:
    """The methods of our client that the benchmark uses. Each thread keeps its connection."""

    def __init__(self, port: int, threads: ThreadPoolExecutor) -> None:
        self._port, self._threads, self._local = port, threads, threading.local()

    def _call(
        self, method: str, key: str, body: bytes | IO[bytes] | None, sink: IO[bytes] | None = None
    ) -> bytes:
        if not hasattr(self._local, "connection"):
            self._local.connection = http.client.HTTPConnection(
                _HOST, self._port, timeout=120, blocksize=1 << 20
            )
        connection = self._local.connection
        headers = {"Content-Length": os.fstat(body.fileno()).st_size} if hasattr(body, "fileno") else {}
        try:
            connection.request(method, f"/{key}?fsync=true" if body else f"/{key}", body, headers)
            response = connection.getresponse()
        except OSError:
            connection.close()
            raise
        if response.status >= 300:
            raise OSError(f"SeaweedFS answered {response.status}: {response.read()!r}")
        if sink:
            shutil.copyfileobj(response, sink, 1 << 20)
        return response.read()

    def _in_thread(self, *arguments) -> asyncio.Future[bytes]:
        return asyncio.wrap_future(self._threads.submit(self._call, *arguments))

    def put(self, key: str, data: bytes | IO[bytes]) -> asyncio.Future[bytes]:
        return self._in_thread("PUT", key, data)

    put_from = put

    def get(self, key: str) -> asyncio.Future[bytes]:
        return self._in_thread("GET", key, None)

    def get_into(self, key: str, sink: IO[bytes]) -> asyncio.Future[bytes]:
        return self._in_thread("GET", key, None, sink)

    def takes_writes(self) -> bool:
        try:
            self._call("PUT", "ready", b"ready")
        except OSError:
            return False
        return True


@contextmanager
def running(folder: Path) -> Iterator[Filer]:
    with ExitStack() as resources:
        ports = resources.enter_context(closing(Ports()))
        processes = resources.enter_context(closing(Processes()))

        def start(role: str, *options: str) -> tuple[int, int]:
            http_port, grpc_port = ports.reserve(), ports.reserve()
            home = folder / f"{role}-{http_port}"
            home.mkdir()
            where = f"-ip={_HOST}", f"-ip.bind={_HOST}", f"-port={http_port}", f"-port.grpc={grpc_port}"
            command = [program(), f"-logdir={home}", role, *where, *options]
            processes.spawn(command, cwd=home, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            return http_port, grpc_port

        options = (
            "-mdir=.",
            "-peers=none",
            "-telemetry=false",
            "-defaultReplication=002",
            "-volumeSizeLimitMB=4096",
        )
        master = "-master={}:{}.{}".format(_HOST, *start("master", *options))
        for _ in range(3):
            start("volume", "-dir=.", "-max=16", master)
        port, _ = start("filer", "-defaultReplicaPlacement=002", "-localSocket=filer.sock", master)
        filer = Filer(port, resources.enter_context(ThreadPoolExecutor(IN_FLIGHT)))
        wait_until(filer.takes_writes, "SeaweedFS to take writes", 120)
        yield filer
