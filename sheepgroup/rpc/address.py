"""HOST:PORT, with an IPv6 host in brackets."""

import re
import socket

from sheepgroup.errors import InvalidInput
from sheepgroup.limits import MAX_HOST_BYTES, check_name
lazy from sheepgroup.hosts import is_ipv6, look_up_blocking

DEFAULT_ADDRESS = "127.0.0.1:7000"
MAX_PORT = 65_535

_ADDRESS = re.compile(
    r"(?:\[([0-9A-Fa-f:.]+(?:%\w+)?)\]|((?:[\w-]{1,63}\.){0,126}[\w-]{1,63}\.?)):(\d{1,5})", re.ASCII
)


def split_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address)
    if not match or int(match[3]) > MAX_PORT:
        raise InvalidInput(
            f"The address {address!r} is not HOST:PORT, such as {DEFAULT_ADDRESS} or [::1]:7000."
        )
    host = match[1] or match[2]
    check_name("host", host.removesuffix("."), may_be_empty=True, max_bytes=MAX_HOST_BYTES)
    return host, int(match[3])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def check_free(host: str, port: int, *, despite_old_connections: bool = True) -> int:
    """Raises the `OSError` that listening there would. Returns the port, which for 0 is a free one."""
    target = look_up_blocking(host, port)[0]
    with socket.socket(socket.AF_INET6 if is_ipv6(target) else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, despite_old_connections)
        probe.bind(target)
        return int(probe.getsockname()[1])
