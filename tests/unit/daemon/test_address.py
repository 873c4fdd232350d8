import pytest

from sheepgroup.errors import InvalidInput
from sheepgroup.rpc.address import split_address

LONGEST = ".".join(["h" * 63] * 4)[:253]


@pytest.mark.parametrize("host", [LONGEST, LONGEST + "."])
def test_the_longest_host_name_is_taken(host):
    assert split_address(f"{host}:1") == (host, 1)


@pytest.mark.parametrize("host", [LONGEST + "h", f"[{':' * (2 << 20)}]"], ids=["name", "brackets"])
def test_a_longer_host_is_refused_before_it_can_get_into_a_record(host):
    with pytest.raises(InvalidInput, match="253 bytes at most; this one has"):
        split_address(f"{host}:1")
