"""`lock run`: the command behaves as if run directly, and never outlives the lock."""

import os
import pty
import signal
import sys
from pathlib import Path

import pytest

from sheepgroup.testing.cluster import SHEEPGROUP, wait_until
from sheepgroup.testing.cluster_host import process_stat

# It ignores SIGTERM, and so does a grandchild that has left its session and its parent.
STUBBORN = "trap '' TERM; (setsid sleep 600 & echo $!); echo $$; exec sleep 600"


def alive(pid):
    try:
        return process_stat(pid)[0] != b"Z"
    except FileNotFoundError, ProcessLookupError:
        return False


def hold(cluster, name):
    holder = cluster.spawn("lock", "run", name, "--", "sh", "-c", STUBBORN)
    pids = [int(holder.stdout.readline()) for _ in range(2)]
    assert all(map(alive, pids))
    return holder, pids


def test_the_command_has_its_arguments_input_environment_and_status(running):
    script = 'cat; printf "[%s]" "$@" "${GRPC_VERBOSITY-unset}"; kill -PIPE $$'
    running.env.pop("GRPC_VERBOSITY", None)
    done = running.run(
        "lock", "run", "a", "--", "sh", "-c", script, "sh", "--help", "", input="in", status=141
    )
    assert (done.stdout, done.stderr) == ("in[--help][][unset]", "")


def test_a_command_that_cannot_be_run_has_the_status_that_a_shell_gives(running):
    assert "No such file" in running.run("lock", "run", "b", "--", "/no/such", status=127).stderr
    assert "Permission denied" in running.run("lock", "run", "b", "--", "/", status=126).stderr
    assert "b" not in [lock.name for lock in running.client().list_locks()]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "paused"])
def test_the_command_is_dead_before_the_lock_passes_on_though_lock_run_is(running, number):
    holder, pids = hold(running, number.name)
    holder.send_signal(number)
    with running.client(1).lock(number.name):
        assert not any(map(alive, pids))
    if number == signal.SIGSTOP:
        holder.send_signal(signal.SIGCONT)
        assert holder.wait() == 1 and "was lost" in holder.stderr.read()


def test_the_command_dies_with_its_guardian(running):
    holder, pids = hold(running, "guardian")
    os.kill(int(process_stat(pids[1])[1]), signal.SIGKILL)
    with running.client(1).lock("guardian"):
        assert not any(map(alive, pids))
    assert holder.wait() == 128 + signal.SIGKILL


def test_a_broken_lock_ends_a_command_that_ignores_sigterm(running):
    holder, pids = hold(running, "broken")
    [listed] = [lock for lock in running.json("lock", "list") if lock["name"] == "broken"]
    assert listed["holders"][0]["node"] == "n0" and f"sh, pid {holder.pid}" in listed["holders"][0]["process"]
    assert (
        f"pid {holder.pid}"
        in running.run("lock", "run", "--wait", 0, "broken", "--", "true", status=1).stderr
    )
    assert f"pid {holder.pid}" in running.run("lock", "break", "broken").stdout
    assert not any(map(alive, pids))
    assert holder.wait() == 1 and "broken by" in holder.stderr.read()
    assert "Nobody holds" in running.run("lock", "break", "broken", status=1).stderr


def test_what_the_command_leaves_behind_does_not_outlive_the_lock(running):
    left_behind = running.run("lock", "run", "c", "--", "sh", "-c", "setsid sleep 600 & echo $!").stdout
    assert not alive(int(left_behind))


def test_sigterm_goes_to_the_command_and_ends_a_wait(running, tmp_path):
    script = "trap 'exit 9' TERM; echo ready; sleep 600 & wait"
    holder = running.spawn("lock", "run", "d", "--", "sh", "-c", script)
    assert holder.stdout.readline() == "ready\n"
    waiter = running.spawn("lock", "run", "d", "--", "touch", tmp_path / "ran")
    wait_until(lambda: any(lock.waiters for lock in running.client().list_locks() if lock.name == "d"))
    waiter.terminate()
    assert waiter.wait() == 128 + signal.SIGTERM
    holder.terminate()
    assert holder.wait() == 9
    with running.client().lock("d", wait=0):
        assert not (tmp_path / "ran").exists()


def test_the_command_has_the_terminal_and_gets_ctrl_c_once(running):
    print_signals = Path(__file__).with_name("print_signals.py")
    ours, theirs = pty.openpty()
    process = running.spawn(
        *("lock", "run", "e", "--", sys.executable, print_signals),
        program=("setsid", "--ctty", "env", "--default-signal=INT", *SHEEPGROUP),
        stdin=theirs,
    )
    os.write(ours, b"typed\n")
    assert process.stdout.readline() == "read typed\n"
    os.write(ours, b"\x03")
    assert process.stdout.readline() == "SIGINT\n"
    process.terminate()
    assert process.communicate()[0] == "SIGTERM\n" and process.returncode == 0
    os.close(ours)
    os.close(theirs)
