import os
import pty
import termios
from contextlib import suppress

import pytest

from sheepgroup.testing.cluster import Cluster


@pytest.fixture
def idle(make_cluster):
    """A cluster with no node started: a key, and an address at which nobody listens."""
    return make_cluster("local", store=False)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """Two nodes that a module's tests share, and leave running."""
    with Cluster(tmp_path_factory.mktemp("shared"), "local", store=False) as cluster:
        yield cluster.start(0, 1).format()
        cluster.check_logs()


@pytest.fixture
def on_terminal():
    """Runs a command with its output on a terminal of 80 columns, and returns what it wrote there."""

    def run(cluster, *args, env=None):
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 80))
        settings = {"TERM": "xterm", "COLUMNS": "80", "NO_COLOR": "", **(env or {})}
        process = cluster.spawn(*args, stdout=theirs, env=settings)
        os.close(theirs)
        written = b""
        with suppress(OSError):  # EIO, once the command has ended.
            while chunk := os.read(ours, 65536):
                written += chunk
        os.close(ours)
        assert process.wait() == 0, process.stderr.read()
        return written.decode().replace("\r\n", "\n")

    return run
