"""Each thing that `hooks` assumes about kazoo's insides. Run these before allowing a later kazoo.

The warning about a name is tested in test_names.py, and those about certificates in test_security.py.
"""

import threading

from sheepgroup.testing.cluster_host import wait_until
from sheepgroup.testing.zookeeper import SETTINGS
from sheepgroup_drivers.zookeeper.hooks import OneThreadHandler


def trouble(rig, node):
    return rig.do(node.driver.report).trouble


def test_the_log_tells_the_timeout_that_the_server_granted(rig):
    rig.timeout_s = 1000
    (node,) = rig.form(1)
    assert node.driver.lease_s == SETTINGS["maxSessionTimeout"] / 1000


def test_the_log_tells_of_a_failed_connection_and_the_handler_of_its_cause(rig):
    node = rig.start(via=f"127.0.0.1:{rig.ports.reserve()}")
    wait_until(lambda: "Connection refused" in trouble(rig, node))


def test_our_select_cuts_short_the_handshake_with_a_silent_server(rig):
    rig.timeout_s = 100_000  # What kazoo's own select would wait.
    node = rig.start(via=f"127.0.0.1:{rig.prepare().listener.port}")
    wait_until(lambda: "hangs up or is silent" in trouble(rig, node))


def test_answers_and_watches_come_with_one_thread_for_a_session(rig):
    before = set(threading.enumerate())
    rig.exchange(*rig.form(2))
    started = [thread for thread in set(threading.enumerate()) - before if "asyncio" not in thread.name]
    assert len(started) == 2


def test_an_error_on_kazoos_thread_ends_the_incarnation(rig, monkeypatch):
    (node,) = rig.form(1)
    errors, select = [ZeroDivisionError()], OneThreadHandler.select

    def fail_once(*arguments):
        if errors:
            raise errors.pop()
        return select(*arguments)

    monkeypatch.setattr(OneThreadHandler, "select", fail_once)
    node.send(b"wakes the thread")
    wait_until(lambda: node.evictions)
    rig.gather(node)
