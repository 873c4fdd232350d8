"""`sheepgroup serve`."""

import gc
import os
import signal
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any
lazy import asyncio

import click

from sheepgroup.folders import PRIVATE_UMASK
from sheepgroup.logs import set_log_style, start_logging
lazy from sheepgroup.daemon.addresses import plan_addresses
lazy from sheepgroup.daemon.main import run_daemon
lazy from sheepgroup.daemon.orphans import reap_orphans
lazy from sheepgroup.daemon.permissions import close_node_files
lazy from sheepgroup.daemon.settings import configure
lazy from sheepgroup.daemon.store_process import StoreProcess
lazy from sheepgroup.disk.directory import STORE_FOLDER


def _setting(flag: str, **details: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """No defaults here: what is not given falls through to the configuration file."""
    variable = "SHEEPGROUP_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, default=None, envvar=variable, show_envvar=True, **details)


@click.command()
@_setting("--dir", metavar="DIR", help="The node's directory. An empty one makes a new node.")
@_setting("--listen", metavar="HOST:PORT", help="Where to answer. [default: 127.0.0.1:7000]")
@_setting("--advertise", metavar="HOST", help="The host by which others reach this node, if it differs.")
@_setting(
    "--driver",
    metavar="SPEC",
    help="local:PATH, zookeeper:HOST:PORT,…/PATH or knet:HOST:PORT,… [default: local, for this user]",
)
@_setting("--name", help="A name for people. Kept from one start to the next.")
@_setting("--zone", help="Nodes that fail together share a zone. Kept from one start to the next.")
@_setting("--weight", type=float, help="Its share of the data; 1 at first. Kept from one start to the next.")
@_setting(
    "--timeout",
    type=float,
    metavar="SECONDS",
    help="How long a member may be silent. [default: the driver's]",
)
@_setting("--no-store", is_flag=True, help="Be a witness: vote, but store nothing.")
@_setting("--attach", is_flag=True, help="Wait for someone else's storage node.")
@_setting(
    "--store-listen",
    metavar="HOST:PORT",
    help="Where the storage node answers. [default: 100 above --listen; on loopback, a free port]",
)
@_setting("--key-file", metavar="FILE", help="The cluster key. [default: in the user's configuration folder]")
@_setting("--metrics", metavar="HOST:PORT", help="Serve Prometheus metrics here. [default: off]")
@_setting("--log-format", type=click.Choice(["text", "json"]), help="[default: text]")
@_setting("--log-level", type=click.Choice(["debug", "info", "warning", "error"]), help="[default: info]")
@_setting("--config", type=Path, metavar="FILE", help="A TOML file of these settings. SIGHUP reads it again.")
def serve(config: Path | None, **given: object) -> None:
    """Run a node in the foreground.

    Flags come before the environment, and that before the configuration file. SIGTERM says goodbye.
    """
    # Until the node can say goodbye, it has nothing to say it to.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    gc.disable()  # Until the node runs.
    os.umask(PRIVATE_UMASK)  # The storage node inherits it.
    start_logging("serve")
    configuration = configure(given, config, set_log_style)
    settings = configuration.settings
    own_store = plan_addresses(settings).store
    with StoreProcess(Path(settings.dir, STORE_FOLDER)) if own_store else nullcontext() as store:
        if os.getpid() == 1:
            reap_orphans(store.pid if store else None)
        close_node_files(Path(settings.dir))
        asyncio.run(run_daemon(configuration, lambda: configure(given, config), store))
