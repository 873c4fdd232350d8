import pytest

from sheepgroup.driver import BadDriverSpec, DriverError
from sheepgroup_drivers.zookeeper.options import SaslOptions, Target, TlsOptions, ZooKeeperOptions


def test_a_target_has_servers_and_a_path():
    assert Target.parse("zk-1.example:2181,[::1]:2/a/b c") == Target("zk-1.example:2181,[::1]:2", "/a/b c")


@pytest.mark.parametrize(
    ("target", "words"),
    [
        *((f"{server}/a", "not HOST:PORT") for server in ("", "zk", "zk:0", "zk:65536", "zk:1,", "a..b:1")),
        *((f"{server}/a", "not HOST:PORT") for server in ("::1:1", "[1.2]:1", "[:::]:1", "z k:1")),
        *((f"{host}:1/a", "can never resolve") for host in ("10.0.0.256", "10.0.0.1.2", "a." * 127 + "a")),
        ("zk:1", "needs a path"),
        ("zk:1/", "needs a path"),
        *(
            (f"zk:1/{path}", "not a ZooKeeper path")
            for path in ("a/", "/a", "a/../b", "a\nb", "\udc80", "🐑")
        ),
        ("zk:1/zookeeper/a", "the server's own"),
        ("zk:1/" + "a" * 1000, "at most"),
    ],
)
def test_a_malformed_target_is_named(target, words):
    with pytest.raises(BadDriverSpec, match=words):
        Target.parse(target)


@pytest.mark.parametrize(
    "options",
    [ZooKeeperOptions(tls=TlsOptions(cert_file="a")), ZooKeeperOptions(sasl=SaslOptions(username="a"))],
)
def test_half_a_credential_is_refused(options):
    with pytest.raises(BadDriverSpec, match=r"In \[zookeeper\."):
        options.check()


@pytest.mark.parametrize("content", [None, b"\xff not a certificate"])
def test_a_missing_or_bad_file_is_named(tmp_path, content):
    file = tmp_path / "secret"
    if content:
        file.touch(0o600)
        file.write_bytes(content)
    for options in (
        ZooKeeperOptions(tls=TlsOptions(ca_file=str(file))),
        ZooKeeperOptions(tls=TlsOptions(cert_file=str(file), key_file=str(file))),
        ZooKeeperOptions(sasl=SaslOptions(username="a", password_file=str(file))),
    ):
        with pytest.raises(DriverError, match=str(file)):
            options.client_arguments()


def test_a_secret_that_others_can_read_is_refused_with_the_remedy(tmp_path):
    file = tmp_path / "secret"
    file.write_text("word")
    file.chmod(0o644)
    sasl = ZooKeeperOptions(sasl=SaslOptions(username="a", password_file=str(file)))
    for options in (
        ZooKeeperOptions(tls=TlsOptions(cert_file="public.pem", key_file=str(file))),
        ZooKeeperOptions(tls=TlsOptions(key_password_file=str(file))),
        sasl,
    ):
        with pytest.raises(DriverError, match=f"chmod o= {file}"):
            options.client_arguments()
    file.chmod(0o640)
    assert sasl.client_arguments()["sasl_options"]["password"] == "word"


def test_kerberos_options_reach_kazoo():
    options = ZooKeeperOptions(sasl=SaslOptions(mechanism="GSSAPI", service="zk", principal="node@EXAMPLE"))
    options.check()
    expected = {"mechanism": "GSSAPI", "service": "zk", "principal": "node@EXAMPLE"}
    assert options.client_arguments() == {"sasl_options": expected}
