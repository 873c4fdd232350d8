"""What a test needs of the machine. If it is missing, the test is skipped with the line that installs it.

With SHEEPGROUP_NO_SKIP=1 the test fails instead, so that a machine that should have everything cannot pass
by leaving tests out.
"""

import os
import shutil
import subprocess
from functools import cache

import pytest

from sheepgroup.testing import zookeeper as zookeeper_server


def require(met: object, remedy: str) -> None:
    if met:
        return
    if os.environ.get("SHEEPGROUP_NO_SKIP") == "1":
        pytest.fail(f"{remedy} (SHEEPGROUP_NO_SKIP=1 forbids a skip)", pytrace=False)
    pytest.skip(remedy, allow_module_level=True)


def program(name: str, package: str | None = None) -> None:
    require(shutil.which(name), f"needs {name}: apt-get install {package or name}")


def root() -> None:
    require(os.geteuid() == 0, "needs root: sudo make test")


def zookeeper() -> None:
    require(zookeeper_server.installed(), "needs a ZooKeeper server: apt-get install zookeeper")


def namespaces() -> None:
    """Network and mount namespaces, and the programs that shape them."""
    root()  # First, since other users may not have these programs on their PATH.
    program("ip", "iproute2")
    program("nft", "nftables")
    program("unshare", "util-linux")
    require(_may_unshare(), "needs namespaces: give the container CAP_SYS_ADMIN and CAP_NET_ADMIN")


@cache
def _may_unshare() -> bool:
    return subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode == 0
