"""The [knet] table of the configuration file."""

import msgspec

from sheepgroup.driver import BadDriverSpec
from sheepgroup_drivers.knet.transport.address import format_address, parse_address
from sheepgroup_drivers.knet.transport.wire import MAX_LINKS, MAX_MTU, MIN_MTU_IPV4


class LinkOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    host: str
    """This machine's address or name on that network."""
    priority: int = 0
    """Of the links that work, the highest priority carries the traffic, and of equals the first."""


class KnetOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    mtu: int = 0
    """The IP packet size to use, on every path that proves to carry it. 0 finds the largest."""
    links: tuple[LinkOptions, ...] = ()
    """Links 1 and up. The advertised host is always link 0, and is listed only to give it a priority."""


def plan_links(options: KnetOptions, host: str) -> tuple[LinkOptions, ...]:
    """Checks the options, and gives this node's links by number."""
    if options.mtu and not MIN_MTU_IPV4 <= options.mtu <= MAX_MTU:
        raise BadDriverSpec(
            f"knet.mtu is 0 (automatic) or from {MIN_MTU_IPV4} to {MAX_MTU}; {options.mtu} cannot work."
        )
    by_host = {link.host: link for link in options.links}
    if len(by_host) < len(options.links):
        raise BadDriverSpec("knet.links names one host twice; each link needs an address of its own.")
    for name in by_host:
        if not _is_host(name):
            raise BadDriverSpec(
                f"{name!r} in knet.links is not a host without a port, such as 10.0.1.1 or fd00::1."
            )
    links = (by_host.pop(host, LinkOptions(host)), *by_host.values())
    if len(links) > MAX_LINKS:
        raise BadDriverSpec(
            f"A node has {MAX_LINKS} links at most; with the advertised one knet.links makes {len(links)}."
        )
    return links


def _is_host(name: str) -> bool:
    try:
        parse_address(format_address((name, 1)))
    except BadDriverSpec:
        return False
    # "10.0.1.1:7000" would pass for IPv6, which has two colons at least.
    return name not in ("0.0.0.0", "::") and name.count(":") != 1
