"""`lock run`: the command behaves as if run directly, and never outlives the lock."""

import itertools
import os
import pty
import re
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from sheepgroup.testing import needs
from sheepgroup.testing.cluster import SHEEPGROUP, wait_until
from sheepgroup.testing.cluster_host import PATIENCE_S, kill_all, process_stat, signal_all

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
    script = 'cat; printf "[%s]" "$@" "${GRPC_VERBOSITY-unset}${GRPC_DNS_RESOLVER-}"; kill -PIPE $$'
    # The workers of a parallel run inherit the resolver from pytest, which has imported the client.
    for name in ("GRPC_VERBOSITY", "GRPC_DNS_RESOLVER"):
        running.env.pop(name, None)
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


@pytest.fixture
def terminal():
    ours, theirs = pty.openpty()
    yield ours, theirs
    os.close(ours)
    os.close(theirs)


def parent(pid):
    return int(process_stat(pid)[1])


def wait_for_a_look(guardian):
    """It looks for new descendants each time that it wakes."""

    def sleeps():
        return int(re.search(r"\nvoluntary_ctxt_switches:\s*(\d+)", status.read_text())[1])

    status = Path(f"/proc/{guardian}/status")
    enough = sleeps() + 3
    wait_until(lambda: sleeps() >= enough)


@pytest.mark.parametrize(
    ("to_lock_run", "to_guardian"),
    list(itertools.product([signal.SIGKILL, signal.SIGSTOP], repeat=2)),
    ids=lambda number: number.name,
)
def test_detached_descendants_die_though_lock_run_and_its_guardian_both_get(
    running, to_lock_run, to_guardian
):
    name = to_lock_run.name + to_guardian.name
    holder, pids = hold(running, name)
    guardian = parent(pids[1])
    wait_for_a_look(guardian)
    signal_all([holder.pid, guardian], signal.SIGSTOP)
    holder.send_signal(to_lock_run)
    signal_all([guardian], to_guardian)
    with running.client(1).lock(name):
        assert not any(map(alive, pids))
    holder.kill()


@pytest.mark.parametrize("options", [[], ["--ctty"]], ids=["no terminal", "terminal"])
def test_a_child_that_the_guardian_never_saw_dies_when_both_are_killed(running, terminal, options):
    script = "trap '' HUP; echo $PPID; read line; sleep 600 & echo $!; wait"
    holder = running.spawn(
        *("lock", "run", "unseen", "--", "sh", "-c", script),
        program=("setsid", *options, *SHEEPGROUP),
        stdin=terminal[1],
    )
    guardian = int(holder.stdout.readline())
    os.kill(guardian, signal.SIGSTOP)
    os.write(terminal[0], b"\n")
    child = int(holder.stdout.readline())
    kill_all([guardian, holder.pid])
    with running.client(1).lock("unseen"):
        assert not alive(child)


def test_a_script_on_a_terminal_outlives_both_and_the_children_do_not(running, terminal):
    script = running.spawn(
        *("lock", "run", "script", "--", "sh", "-c", "sleep 600 & echo $! $PPID; wait"),
        program=("setsid", "--ctty", "sh", "-c", '"$@"; read line; echo $line', "sh", *SHEEPGROUP),
        stdin=terminal[1],
    )
    child, guardian = map(int, script.stdout.readline().split())
    wait_for_a_look(guardian)
    kill_all([guardian, parent(guardian)])
    with running.client(1).lock("script"):
        assert not alive(child)
    os.write(terminal[0], b"alive\n")
    assert script.stdout.readline() == "alive\n"


def test_ctrl_z_stops_the_job_and_its_pipeline_outlives_the_command(make_cluster, terminal):
    cluster = make_cluster("local", store=False, timeout_s=60).start(0).format()
    job = '"$@" | (cat; sleep 0.5; echo last); echo stopped; read line; fg >/dev/null'
    shell = cluster.spawn(
        *("lock", "run", "a", "--", "sh", "-c", "echo $$; read line; echo $line"),
        program=("setsid", "--ctty", "env", "--default-signal", "bash", "-mc", job, "bash", *SHEEPGROUP),
        stdin=terminal[1],
        stderr=terminal[1],
    )
    command = int(shell.stdout.readline())
    os.write(terminal[0], b"\x1a")
    assert shell.stdout.readline() == "stopped\n"
    wait_until(lambda: process_stat(command)[0] == b"T")
    os.write(terminal[0], b"go on\ntyped\n")
    assert shell.stdout.read() == "typed\nlast\n" and shell.wait() == 0


def test_a_broken_lock_ends_a_command_that_ignores_sigterm(running):
    holder, pids = hold(running, "broken")
    [listed] = [lock for lock in running.json("lock", "list") if lock["name"] == "broken"]
    assert listed["holders"][0]["node"] == "n0" and f"sh, pid {holder.pid}" in listed["holders"][0]["process"]
    assert listed["holders"][0]["token_text"] == str(listed["holders"][0]["token"])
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


def test_a_process_that_cannot_be_killed_is_named_and_the_lock_is_kept_for_it(running):
    needs.root()
    script = "setpriv --reuid 65534 sh -c 'echo $$; exec sleep 600' & read line"
    holder = running.spawn(
        *("lock", "run", "other user", "--", "sh", "-c", script),
        program=("setpriv", "--bounding-set=-kill", *SHEEPGROUP),
        stdin=subprocess.PIPE,
    )
    stranger = int(holder.stdout.readline())
    print(file=holder.stdin, flush=True)
    assert select.select([holder.stderr], [], [], PATIENCE_S / 4)[0]
    assert f"process {stranger}" in holder.stderr.readline()
    running.run("lock", "run", "--wait", 0, "other user", "--", "true", status=1)
    os.kill(stranger, signal.SIGKILL)
    assert holder.wait() == 0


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


def test_the_command_has_the_terminal_and_gets_ctrl_c_once(running, terminal):
    print_signals = Path(__file__).with_name("print_signals.py")
    ours, theirs = terminal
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
