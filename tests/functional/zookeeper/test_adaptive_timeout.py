"""Without `--timeout`, a member's lease is shorter than its session."""

import math

from sheepgroup.driver import Departure
from sheepgroup.testing.cluster_host import wait_until
from sheepgroup.testing.zookeeper import ZooKeeperServer


def test_a_member_is_dropped_by_its_lease_whatever_the_session_and_a_false_alarm_lengthens_it(
    make_rig, tmp_path, caplog
):
    # So long a session never expires, so only the lease can drop the member.
    rig = make_rig(ZooKeeperServer(tmp_path, {"minSessionTimeout": 110_000}).start())
    rig.timeout_s = 110
    (judge,), relay = rig.form(1), rig.relay()
    rig.timeout_s, rig.adaptive = 0.5, True
    victim = rig.start(via=relay.address)

    def cut_off_after_a_false_alarm():
        rig.gather(judge, victim)
        lease_s, incarnation = victim.driver.lease_s, victim.incarnation
        rig.do(relay.close)
        left = wait_until(lambda: [view.left for view in judge.views if incarnation in view.left])
        assert left == [{incarnation: Departure.SILENT}]
        rig.do(relay.open)
        wait_until(lambda: victim.incarnation != incarnation)
        rig.gather(judge, victim)
        return victim.driver.lease_s == 2 * lease_s

    # On a busy machine the member may be away for so long that it was no false alarm.
    wait_until(cut_off_after_a_false_alarm)
    assert "changed the timeout" not in caplog.text


def test_an_outage_longer_than_the_lease_and_shorter_than_the_session_drops_nobody(make_rig, tmp_path):
    rig = make_rig(ZooKeeperServer(tmp_path, {"minSessionTimeout": 110_000}).start())
    rig.timeout_s, rig.adaptive = 2.0, True
    nodes = rig.form(3)
    view = nodes[0].view
    rig.server.pause()
    wait_until(lambda: not any(node.leased for node in nodes))
    rig.server.resume()
    rig.exchange(*nodes)
    assert rig.gather(*nodes) == view


def test_a_node_that_joins_a_large_group_takes_a_longer_lease(rig):
    rig.form(17)
    rig.timeout_s, rig.adaptive = 1.4, True
    node = rig.prepare()
    assert node.driver.confirmed_at() == -math.inf
    rig.do(node.join)
    wait_until(lambda: node.leased)
    assert node.driver.lease_s == node.driver.timeout_s == 2.8
