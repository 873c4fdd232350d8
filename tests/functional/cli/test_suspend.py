"""Leases run out while a machine is suspended, though its monotonic clock stands still."""

import math
import signal
import struct
import sys
import time
from pathlib import Path

import pytest

from sheepgroup.testing.cluster import wait_until
from sheepgroup.testing.cluster_host import PATIENCE_S, is_alive

HOLDER = """
import os, signal, time
from sheepgroup.client import Client
lock = Client().acquire("disk")
print(lock.held, flush=True)
if input() == "wait":
    print(lock.lost.wait())
else:
    os.kill(os.getpid(), signal.SIGSTOP)
    print(lock.held, lock.lost.is_set(), lock.valid_until > time.monotonic())
"""


class Machine:
    """The monotonic clock of the processes that have `env`."""

    def __init__(self, folder):
        self._file = folder / "suspend"
        self._file.touch()
        self._set(math.inf, math.inf)
        # The guardian is started with -IS, which would keep our clock from it.
        python = folder / "python"
        python.write_text(f'#!/bin/sh\n[ "$1" = -IS ] && shift\nexec "{sys.executable}" -P "$@"\n')
        python.chmod(0o700)
        self.env = {
            "PYTHONPATH": str(Path(__file__).with_name("suspended")),
            "SUSPEND_FILE": str(self._file),
            "SUSPEND_PYTHON": str(python),
        }

    def _set(self, stopped, resumed):
        self._stopped = stopped
        with self._file.open("r+b") as file:
            file.write(struct.pack("dd", stopped, resumed))

    def stop_clock(self):
        self._set(time.monotonic(), math.inf)

    def resume_clock(self):
        self._set(self._stopped, time.monotonic())


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def hold(cluster, machine):
    holder = cluster.spawn("-c", HOLDER, program=[sys.executable], env=machine.env, stdin=-1)
    assert holder.stdout.readline() == "True\n"
    return holder


def test_a_holder_knows_at_its_first_look(running, machine):
    holder = hold(running, machine)
    machine.stop_clock()
    print("look", file=holder.stdin, flush=True)
    with running.client(1).lock("disk"):
        machine.resume_clock()
        holder.send_signal(signal.SIGCONT)
        assert holder.stdout.readline() == "False True False\n"


def test_a_holder_is_told_without_looking(idle, machine):
    holder = hold(idle.start(0).format(), machine)
    idle.freeze(0)
    machine.stop_clock()
    assert holder.communicate("wait\n", PATIENCE_S / 4)[0] == "True\n"


def test_the_command_of_lock_run_dies_by_the_boot_clock(running, machine):
    script = "trap '' TERM; echo $$; exec sleep 600"
    holder = running.spawn("lock", "run", "job", "--", "sh", "-c", script, env=machine.env)
    command = int(holder.stdout.readline())
    machine.stop_clock()
    holder.send_signal(signal.SIGSTOP)
    with running.client(1).lock("job"):
        assert not is_alive(command)
    machine.resume_clock()
    holder.send_signal(signal.SIGCONT)
    assert holder.wait() == 1 and "was lost" in holder.stderr.read()


def test_a_node_has_no_lease_on_waking_until_it_hears_the_others(make_cluster, machine):
    """The others are frozen too, so that only its clock can tell it."""
    cluster = make_cluster("knet", store=False, timeout_s=2)
    cluster[2].env = machine.env
    cluster.start(0, 1, 2).format().freeze(0, 1, 2)
    machine.stop_clock()
    lease_end = time.monotonic() + cluster.timeout_s
    wait_until(lambda: time.monotonic() > lease_end)
    assert cluster.thaw(2).info(2).status == "isolated"
    machine.resume_clock()
    cluster.thaw(0, 1).wait_running(0, 1, 2)
    assert cluster.client(2).acquire("disk").held
