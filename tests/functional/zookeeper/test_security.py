import datetime
import ipaddress
import logging

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from kazoo.exceptions import NoAuthError
from kazoo.security import make_digest_acl

from sheepgroup.testing.cluster_host import wait_until
from sheepgroup.testing.zookeeper import QUICK_START, ZooKeeperServer
from sheepgroup_drivers.zookeeper import membership, old_version
from sheepgroup_drivers.zookeeper.access import Access
from sheepgroup_drivers.zookeeper.options import SaslOptions, TlsOptions, ZooKeeperOptions
from tests.functional.zookeeper.rig import KEY, znodes

NEW_KEY = b"n" * 32


def assert_closed(client, paths):
    for path in paths:
        for attempt in (client.get, client.get_children, lambda path: client.set(path, b"")):
            with pytest.raises(NoAuthError):
                attempt(path)


def test_every_znode_is_closed_to_a_client_without_the_key(rig, monkeypatch):
    monkeypatch.setattr(membership, "DIRECT_READERS", 0)
    rig.exchange(*rig.form(2))
    client, outsider = rig.client(), rig.client(keys=())
    wait_until(lambda: client.exists(f"{rig.path}/roster"))
    paths = znodes(client, rig.path)
    assert {path.split("/")[3] for path in znodes(client, rig.layout.root) if path.count("/") > 3} == {
        "alive",
        "heads",
        "members",
        "packs",
        "queue",
    }
    assert_closed(outsider, paths)
    for parent in (rig.path, rig.layout.root, *rig.layout.folders, rig.layout.segment(1)):
        with pytest.raises(NoAuthError):
            outsider.create(f"{parent}/00")


def test_a_retired_key_is_closed_out_after_a_rotation(rig):
    nodes = rig.form(2)
    for keys in ((KEY, NEW_KEY), (NEW_KEY, KEY), (NEW_KEY,)):
        for place, node in enumerate(nodes):
            rig.do(node.driver.leave)
            nodes[place] = rig.start(keys=keys)
            rig.gather(*nodes)
            rig.exchange(*nodes)
    assert not any(node.evictions for node in nodes)
    client, acl = rig.client(keys=(NEW_KEY,)), Access([NEW_KEY], rig.path).full
    # The oldest member makes the znodes for nodes of 0.1.1 anew, a moment after its view.
    wait_until(
        lambda: client.exists(f"{rig.path}/roster") and client.get_acls(f"{rig.path}/roster")[0] == acl
    )
    wait_until(lambda: len(client.get_children(f"{rig.path}/queue")) == 1)
    paths = znodes(client, rig.path)
    entries = sorted(path for path in paths if path.startswith(rig.layout.segment(1) + "/"))
    # Older entries wait to be trimmed, and nobody may change them.
    assert_closed(rig.client(keys=(KEY,)), {*paths} - {*entries} | {entries[-1]})
    assert "another key" in rig.start(keys=(KEY,)).wait_failure()


def test_a_rotation_reaches_the_znodes_for_old_nodes_before_they_are_made_anew(rig, monkeypatch):
    client = rig.client(keys=(KEY, NEW_KEY))
    (node,) = rig.form(1)
    wait_until(lambda: client.exists(f"{rig.path}/roster"))
    rig.do(node.driver.leave)
    with monkeypatch.context() as patch:
        patch.setattr(old_version, "PAUSE_S", 1000)
        (node,) = rig.form(1, keys=(NEW_KEY, KEY))
        rig.do(node.driver.leave)
    node = rig.start(keys=(NEW_KEY,))
    wait_until(lambda: node.failure or client.get_children(f"{rig.path}/queue") == ["2"])
    assert not node.failure


def test_a_node_that_slept_through_a_rotation_does_not_close_out_the_new_key(rig):
    nodes = rig.form(2, keys=(NEW_KEY, KEY))
    assert "lacks the cluster key" in rig.start(keys=(KEY,)).wait_failure()
    rig.gather(*nodes, rig.start(keys=(NEW_KEY,)))


def test_a_node_with_only_a_key_that_is_not_in_use_yet_is_told_that_it_lacks_one(rig, monkeypatch):
    monkeypatch.setattr(old_version, "PAUSE_S", 1000)
    (old,) = rig.form(1)
    rig.gather(old, both := rig.start(keys=(KEY, NEW_KEY)))
    # The ACLs now admit the new key, but the next view is sealed under the old one alone.
    rig.do(both.driver.close)
    rig.gather(old)
    assert "lacks the cluster key" in rig.start(keys=(NEW_KEY,)).wait_failure()


def test_clusters_with_different_keys_share_a_server_and_a_parent(rig):
    first = rig.form(2, path=f"{rig.path}/clusters/første")
    second = rig.form(2, path=f"{rig.path}/clusters/second", keys=(NEW_KEY,))
    rig.exchange(*first)
    rig.exchange(*second)
    assert set(first[0].payloads).isdisjoint(second[0].payloads)


def test_an_empty_path_that_was_made_beforehand_is_taken_and_closed(rig):
    outsider = rig.client(keys=())
    outsider.create(rig.path)
    rig.form(1)
    assert_closed(outsider, [rig.path])


def test_a_path_that_holds_other_data_is_refused_and_left_alone(rig):
    owner = rig.client(keys=())
    owner.create(f"{rig.path}/brokers", makepath=True)
    assert "holds something else's znodes" in rig.start().wait_failure()
    assert owner.get_children(rig.path) == ["brokers"]


def test_a_path_under_a_closed_znode_is_a_clear_error(rig):
    rig.client().create(rig.path, acl=[make_digest_acl("someone", "else", all=True)])
    assert "lies under a closed znode" in rig.start(path=f"{rig.path}/cluster").wait_failure()


def test_a_roster_of_another_kind_is_a_clear_error(rig):
    rig.client().create(rig.layout.view, b"monday: Ann", makepath=True)
    assert "cannot read" in rig.start().wait_failure()


def test_a_wrong_key_ends_the_daemon_with_one_sentence(make_cluster):
    cluster = make_cluster("zookeeper", store=False).start(0)
    cluster[1].env = {"SHEEPGROUP_KEY_FILE": str(cluster.folder / "another.key")}
    assert cluster.launch(1).wait_exit(1) == 1
    assert "belongs to a cluster with another key" in cluster[1].log().splitlines()[-1]


def test_a_port_that_is_not_zookeepers_is_named_as_the_trouble(rig):
    rig.timeout_s = 1
    node = rig.start(via=f"127.0.0.1:{rig.prepare().listener.port}")
    wait_until(lambda: "hangs up or is silent" in rig.do(node.driver.report).trouble)


def test_no_password_reaches_the_log(rig, caplog):
    caplog.set_level(1)
    rig.exchange(*rig.form(1))
    logging.getLogger(__name__).debug("the end")
    assert "the end" in caplog.text
    assert Access([KEY], rig.path).logins[0][1] not in caplog.text


def certificate(path):
    """A self-signed one for 127.0.0.1, in one file with its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, path.stem)])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    signed = (
        x509.CertificateBuilder(
            name, name, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.touch(0o600)
    path.write_bytes(secret + signed.public_bytes(pem))
    return str(path)


def test_tls_with_a_client_certificate(make_rig, tmp_path):
    ours, theirs, strange = (certificate(tmp_path / f"{name}.pem") for name in ("node", "server", "stranger"))
    server = ZooKeeperServer(tmp_path)
    port = server.reserve_port()
    server.settings |= {
        "serverCnxnFactory": "org.apache.zookeeper.server.NettyServerCnxnFactory",
        "secureClientPort": port,
        "secureClientPortAddress": "127.0.0.1",
        "ssl.keyStore.location": theirs,
        "ssl.trustStore.location": ours,
    }
    rig, secure = make_rig(server.start()), f"127.0.0.1:{port}"

    def start(via=secure, **tls):
        return rig.start(via=via, options=ZooKeeperOptions(tls=TlsOptions(**tls)))

    nodes = [start(ca_file=theirs, cert_file=ours, key_file=ours) for _ in range(2)]
    rig.gather(*nodes)
    nodes[0].send(bytes(1 << 20))
    rig.exchange(*nodes)
    assert "self-signed certificate" in start(ca_file=strange, cert_file=ours, key_file=ours).wait_failure()
    assert (
        "mismatch" in start(f"localhost:{port}", ca_file=theirs, cert_file=ours, key_file=ours).wait_failure()
    )
    assert "certificate" in start(ca_file=theirs, cert_file=strange, key_file=strange).wait_failure()
    assert "certificate" in start(ca_file=theirs).wait_failure()


def test_sasl_lets_in_the_right_password_only(make_rig, tmp_path):
    jaas = tmp_path / "jaas.conf"
    jaas.write_text(
        'Server { org.apache.zookeeper.server.auth.DigestLoginModule required user_node="right"; };'
    )
    settings = {
        "authProvider.1": "org.apache.zookeeper.server.auth.SASLAuthenticationProvider",
        "sessionRequireClientSASLAuth": "true",
        "fips-mode": "false",  # It is on in newer servers, and forbids DIGEST-MD5.
    }
    java_options = (*QUICK_START, f"-Djava.security.auth.login.config={jaas}")
    rig = make_rig(ZooKeeperServer(tmp_path, settings, java_options).start())

    def start(password):
        (tmp_path / password).touch(0o600)
        (tmp_path / password).write_text(f"{password}\n")
        sasl = SaslOptions(username="node", password_file=str(tmp_path / password))
        return rig.start(options=ZooKeeperOptions(sasl=sasl))

    nodes = [start("right"), start("right")]
    view = rig.gather(*nodes)
    for stranger in (start("wrong"), rig.start()):
        assert "refuses this node's login" in stranger.wait_failure()
    rig.server.kill().start()
    rig.exchange(*nodes)
    assert nodes[0].view == view
