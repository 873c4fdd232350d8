"""Servers as their administrators set them up. Some of these cases differ only from 3.8.4 and 3.9.2 on."""

import pytest
from kazoo.exceptions import NoAuthError
from kazoo.security import make_acl, make_digest_acl

from sheepgroup.testing.cluster_host import wait_until
from sheepgroup.testing.zookeeper import ZooKeeperServer
from tests.functional.zookeeper.rig import KEY

NEW_KEY = b"n" * 32
CLOSED = [make_digest_acl("someone", "else", all=True)]


def with_digest(make_rig, folder, algorithm):
    return make_rig(ZooKeeperServer(folder, {"DigestAuthenticationProvider.digestAlg": algorithm}).start())


@pytest.mark.parametrize("algorithm", ["SHA-256", "SHA3-512"])
def test_the_acl_follows_the_servers_digest_algorithm(make_rig, tmp_path, algorithm):
    rig = with_digest(make_rig, tmp_path, algorithm)
    outsider = rig.client(keys=())
    outsider.create(made_beforehand := f"{rig.path}-made")
    rig.exchange(*rig.form(2, path=made_beforehand))
    first = rig.start(keys=(KEY, NEW_KEY))
    rig.gather(first)
    rig.do(first.driver.leave)
    rig.exchange(*rig.form(2, keys=(NEW_KEY,)))
    for client, path in ((outsider, made_beforehand), (rig.client(keys=(KEY,)), rig.path)):
        with pytest.raises(NoAuthError):
            client.get_children(path)


def test_a_digest_algorithm_that_python_lacks_is_a_clear_error(make_rig, tmp_path):
    rig = with_digest(make_rig, tmp_path, "MD2")
    assert "Set its digestAlg" in rig.start().wait_failure()


def test_the_znodes_above_the_path_need_not_be_readable(rig):
    admin = rig.client(keys=())
    admin.create(rig.path)
    admin.create(f"{rig.path}/tenants", acl=[make_acl("world", "anyone", create=True)])
    admin.set_acls(rig.path, CLOSED)
    nodes = [rig.start(path=f"{rig.path}/tenants/sheep/first") for _ in range(2)]
    wait_until(lambda: all(node.view or node.failure for node in nodes))
    assert [node.failure for node in nodes] == [None, None]
    rig.gather(*nodes)


def set_quota(client, path, limit):
    """Writes what `setquota` of ZooKeeper's own shell writes."""
    quota = f"/zookeeper/quota{path}"
    client.create(f"{quota}/zookeeper_limits", f"count=-1,bytes=-1;{limit}".encode(), makepath=True)
    client.create(f"{quota}/zookeeper_stats", b"count=0,bytes=0")


def test_a_hard_quota_stops_a_joiner_or_a_member_with_a_clear_error(make_rig, tmp_path):
    rig = make_rig(ZooKeeperServer(tmp_path, {"enforceQuota": "true"}).start())
    admin = rig.client(keys=())
    for path, limit in (("/few", "countHardLimit=3"), ("/small", "byteHardLimit=100000")):
        admin.create(path)
        set_quota(admin, path, limit)
    (member,) = rig.form(1, path="/small")
    member.send(bytes(200_000))
    for node in (rig.start(path="/few"), member):
        wait_until(lambda node=node: node.failure or node.evictions)
        assert not node.evictions
        assert "hard quota" in str(node.failure)
