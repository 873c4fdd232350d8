"""One node of a test cluster: how it is started, and what it reports."""

import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from sheepgroup.rpc import admin_pb2, group_pb2
from sheepgroup.rpc.address import join_address

SHEEPGROUP = (sys.executable, "-m", "sheepgroup")


@dataclass
class Node:
    """Change any field before a start; it holds for later starts too."""

    name: str
    dir: Path
    port: int
    log_file: Path
    host: str = "127.0.0.1"
    """Where it listens. The test process must be able to reach it."""
    store: bool | None = None
    """Whether it runs the built-in storage node. None leaves that to the cluster."""
    spec: str | None = None
    """The value of `--driver`. None leaves that to the cluster."""
    args: Sequence[object] = ()
    """More arguments for `serve`."""
    config: str = ""
    """The text of its configuration file, in place of the cluster's."""
    env: dict[str, str] = field(default_factory=dict)
    prefix: Sequence[str] = ()
    """A command that execs the rest, such as `ip netns exec NAME`."""
    program: Sequence[str] = SHEEPGROUP
    process: subprocess.Popen[bytes] | None = None
    attached: subprocess.Popen[bytes] | None = None
    frozen: bool = False
    log_start: int = 0
    """Where the latest run begins in the log file."""

    @property
    def address(self) -> str:
        return join_address(self.host, self.port)

    @property
    def config_file(self) -> Path:
        return self.log_file.with_suffix(".toml")

    @property
    def attached_dir(self) -> Path:
        return self.log_file.with_suffix(".attached")

    @property
    def alive(self) -> bool:
        return self.process is not None and self.process.poll() is None

    @property
    def pid(self) -> int:
        assert self.process and self.alive, f"{self.name} is not up"
        return self.process.pid

    def log(self, *, latest_run: bool = False) -> str:
        content = self.log_file.read_bytes() if self.log_file.exists() else b""
        return content[self.log_start if latest_run else 0 :].decode(errors="replace")


@dataclass(frozen=True)
class Info:
    """`cluster info`, with nodes as sorted names."""

    status: str
    epoch: int
    term: int
    members: list[str]
    present: list[str]
    missing: list[str]
    strangers: list[str]
    reason: str
    reply: admin_pb2.ClusterInfo = field(repr=False, compare=False)

    @classmethod
    def of(cls, reply: admin_pb2.ClusterInfo) -> Self:
        return cls(
            status=group_pb2.Status.Name(reply.status).removeprefix("STATUS_").lower(),
            epoch=reply.last.epoch,
            term=reply.last.term,
            members=names(reply.last.members),
            present=names(reply.present),
            missing=names(absentee.node for absentee in reply.missing),
            strangers=names(reply.strangers),
            reason=reply.reason,
            reply=reply,
        )


def names(nodes: Iterable[group_pb2.Node | Node]) -> list[str]:
    return sorted(node.name for node in nodes)
