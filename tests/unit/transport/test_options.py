import os

import pytest

from sheepgroup.driver import BadDriverSpec
from sheepgroup_drivers.knet.transport.core import Transport
from sheepgroup_drivers.knet.transport.options import KnetOptions, LinkOptions


def transport(address="10.0.0.1:7000", mtu=0, hosts=()):
    return Transport("n0", address, [b"key"], KnetOptions(mtu, tuple(map(LinkOptions, hosts))), os.urandom)


def test_the_advertised_address_is_link_0_wherever_it_is_listed():
    addresses = transport(hosts=["fd00::1", "10.0.0.1", "n0.example"]).addresses
    assert addresses == ("10.0.0.1:7000", "[fd00::1]:7000", "n0.example:7000")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        *(({"mtu": mtu}, "from 576 to 65520") for mtu in (-1, 1, 575, 65_521)),
        *(
            ({"hosts": [host]}, "not a host")
            for host in ("", "10.0.1.1:7000", "[::1]", "0.0.0.0", "::", "a b")
        ),
        ({"hosts": ["a", "a"]}, "twice"),
        ({"hosts": "abcdefgh"}, "8 links at most"),
        *(({"address": address}, "not HOST:PORT") for address in ("a", "a:0", "a:65536", "::1:7000")),
    ],
)
def test_what_cannot_work_is_refused(settings, cause):
    with pytest.raises(BadDriverSpec, match=cause):
        transport(**settings)


def test_a_reload_cannot_change_the_hosts():
    with pytest.raises(BadDriverSpec, match="only with a restart"):
        transport(hosts=["a"]).reconfigure(KnetOptions())
