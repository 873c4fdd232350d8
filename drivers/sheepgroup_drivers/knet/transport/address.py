"""An address is HOST:PORT as a person wrote it; an endpoint is where a datagram really came from."""

import re

from sheepgroup.driver import BadDriverSpec
from sheepgroup.hosts import Endpoint, is_ipv6

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]{2,45}(?:%\w{1,15})?)\]|([\w.-]{1,253})):(\d{1,5})", re.ASCII)


def parse_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match[3]) <= 65535:
        raise BadDriverSpec(
            f"The peer {address!r} is not HOST:PORT, such as 10.0.0.1:7000 or [fd00::1]:7000."
        )
    return match[1] or match[2], int(match[3])


def format_address(endpoint: Endpoint) -> str:
    host, port = endpoint[:2]
    return f"[{host}]:{port}" if is_ipv6(endpoint) else f"{host}:{port}"
