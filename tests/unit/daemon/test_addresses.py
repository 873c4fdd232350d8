"""What a node listens on and publishes, for each way to set it."""

import socket

import pytest

from sheepgroup.daemon.addresses import plan_addresses
from sheepgroup.daemon.settings import Settings
from sheepgroup.errors import InvalidInput


@pytest.mark.parametrize(
    ("settings", "listens", "publishes"),
    [
        ({}, "127.0.0.1:0", "127.0.0.1:0"),
        ({"listen": "localhost:7000"}, "localhost:0", "localhost:0"),
        ({"listen": "[::1]:7000"}, "[::1]:0", "[::1]:0"),
        ({"listen": "10.0.0.1:0"}, "10.0.0.1:0", "10.0.0.1:0"),
        ({"listen": "10.0.0.1:7000"}, "10.0.0.1:7100", "10.0.0.1:7100"),
        ({"listen": "a:7000", "advertise": "b"}, "a:7100", "b:7100"),
        ({"advertise": "b"}, "127.0.0.1:7100", "b:7100"),
        ({"listen": "[::]:7000", "advertise": "fd00::1"}, "[::]:7100", "[fd00::1]:7100"),
        ({"listen": "a:7000", "advertise": "b", "store_listen": "a:9"}, "a:9", "b:9"),
        ({"listen": "a:7000", "store_listen": "0.0.0.0:9"}, "0.0.0.0:9", "a:9"),
        ({"listen": "a:7000", "advertise": "b", "store_listen": "storage:9"}, "storage:9", "storage:9"),
    ],
)
def test_the_storage_nodes_addresses_follow_from_the_settings(settings, listens, publishes):
    store = plan_addresses(Settings(**settings)).store
    assert (store.address, store.published) == (listens, publishes)


def test_a_wildcard_publishes_the_machines_name(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "box")
    assert plan_addresses(Settings(listen="0.0.0.0:7000")).daemon.published == "box:7000"
    monkeypatch.setattr(socket, "gethostname", lambda: "(none)")
    with pytest.raises(InvalidInput, match="give --advertise"):
        plan_addresses(Settings(listen="0.0.0.0:7000"))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"advertise": "0.0.0.0"}, "by which others reach"),
        ({"listen": "0.0.0.0:7000", "advertise": "fd00::1"}, r"give --listen \[::\]:7000"),
        ({"listen": "[fd00::1]:7000", "store_listen": "0.0.0.0:9"}, r"give --store-listen \[::\]:9"),
        ({"listen": "10.0.0.1:65500"}, "no port 65600"),
    ],
)
def test_addresses_that_can_never_work_are_refused(settings, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        plan_addresses(Settings(**settings))
