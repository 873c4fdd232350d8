"""HOST:PORT, with an IPv6 host in brackets."""

import re

from sheepgroup.errors import InvalidInput

DEFAULT_ADDRESS = "127.0.0.1:7000"

_ADDRESS = re.compile(
    r"(?:\[([0-9A-Fa-f:.]+(?:%\w+)?)\]|((?:[\w-]{1,63}\.){0,126}[\w-]{1,63}\.?)):(\d{1,5})", re.ASCII
)


def split_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address)
    if not match or int(match[3]) > 65535:
        raise InvalidInput(
            f"The address {address!r} is not HOST:PORT, such as {DEFAULT_ADDRESS} or [::1]:7000."
        )
    return match[1] or match[2], int(match[3])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
