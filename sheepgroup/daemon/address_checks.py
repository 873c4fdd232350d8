"""Whether this machine has a node's names and addresses. At boot they often come after the node."""

import asyncio
import errno
import gc
import logging
from collections.abc import Callable
from contextlib import suppress

from sheepgroup.daemon import systemd
from sheepgroup.daemon.addresses import Addresses, Listener, ipv4_only, plan_addresses
from sheepgroup.daemon.settings import Settings
from sheepgroup.errors import SheepgroupError
from sheepgroup.hosts import explain_loopback, is_ipv6, is_loopback, is_wildcard, look_up, look_up_number
from sheepgroup.rpc.address import check_free

logger = logging.getLogger(__name__)

_RETRY_S = 0.25
_WATCH_S = 2.0
_SLOW_LOOKUP_S = 2.0
_START_EXTENSION_US = 60_000_000


async def wait_for_addresses(settings: Settings) -> Addresses:
    """Returns once the node can listen, and until then says why not. Raises for what waiting cannot mend."""
    said = ""

    def say(reason: str) -> None:
        nonlocal said
        if reason != said:
            logger.warning("Waiting to start. %s", said := reason)
        systemd.notify(STATUS=f"starting: {reason}", EXTEND_TIMEOUT_USEC=str(_START_EXTENSION_US))
        gc.enable()  # It is off during the start, which may now last for days.

    while True:
        addresses = plan_addresses(settings)  # Anew, since DHCP may rename the machine.
        checking = asyncio.ensure_future(why_not_ready(addresses))
        while not (await asyncio.wait([checking], timeout=_SLOW_LOOKUP_S))[0]:
            say(said or "The name server has not answered yet.")
        if not (reason := checking.result()):
            break
        say(reason)
        await asyncio.sleep(_RETRY_S)
    # The nodes of the local driver share one machine anyway.
    if not settings.driver.startswith("local:") and (warning := await loopback_warning(addresses.daemon)):
        logger.warning("%s", warning)
    return addresses


async def why_not_ready(addresses: Addresses) -> str:
    """The name or address that is lacking, with the remedy; empty if none is. It takes no port."""
    for listener in addresses.listeners:
        if reason := await _why_not_ready(listener):
            return reason
    return ""


async def _why_not_ready(listener: Listener) -> str:
    # On a wildcard, the published name decides between IPv4 and IPv6.
    by_published = is_wildcard(listener.host) and listener.published_host
    name = listener.published_host if by_published else listener.host
    try:
        first, *_ = await look_up(name, 0)
    except OSError as error:
        setting = "--advertise" if by_published else listener.setting
        return f"The name {name} does not resolve: {error.strerror}. If it is wrong, set {setting}."
    if by_published:
        return ipv4_only(listener) if is_ipv6(first) and ":" not in listener.host else ""
    try:
        check_free(name, 0)
    except OSError as error:
        if error.errno != errno.EADDRNOTAVAIL:
            raise SheepgroupError(f"Cannot listen on {listener.address}: {error.strerror}.") from None
        shown = name if name == first[0] else f"{first[0]} ({name})"
        return (
            f"No interface of this machine has the address {shown}. If it is wrong, set {listener.setting}."
        )
    return ""


async def loopback_warning(listener: Listener) -> str:
    """Says so if a name that looks like the machine's own keeps other machines out; otherwise empty."""
    if is_wildcard(listener.host):
        if listener.published_host == "localhost":
            return (
                "This node publishes the name localhost, by which no other machine finds it; set --advertise."
            )
    elif not is_loopback(listener.host):
        with suppress(OSError):
            if is_loopback(number := (await look_up(listener.host, 0))[0][0]):
                return (
                    f"No other machine can reach {listener.address}, because "
                    f"{explain_loopback(listener.host, number)}. Correct that, or give {listener.setting} "
                    "an address of this machine."
                )
    return ""


async def watch_address(listener: Listener, give_up: Callable[[str, SheepgroupError], None]) -> None:
    """Says when the machine loses the address. Its sockets work again if it returns, but cannot move."""
    if is_wildcard(listener.host) or is_loopback(listener.host):
        return
    bound, lost = "", False
    while True:
        bound = bound or await _own_number(listener.host)
        await asyncio.sleep(_WATCH_S)
        if not bound or _is_here(bound):
            if lost:
                logger.info("This machine has the address %s again.", bound)
            lost = False
            continue
        if not lost:
            logger.warning("This machine has lost the address %s, on which the node listens.", bound)
        lost = True
        if (moved := await _own_number(listener.host)) not in ("", bound):
            reason = f"its name {listener.host} has moved from {bound} to {moved}"
            give_up(reason, SheepgroupError(f"This node stops, because {reason}; start it again."))
            return


async def _own_number(host: str) -> str:
    """What the host resolves to, if this machine has that address; otherwise empty."""
    try:
        # The scope of a link-local address is in the name, and not in what the lookup gives.
        number: str = host if look_up_number(host, 0) else (await look_up(host, 0))[0][0]
    except OSError:
        return ""
    return number if _is_here(number) else ""


def _is_here(number: str) -> bool:
    try:
        check_free(number, 0)
    except OSError as error:
        return error.errno != errno.EADDRNOTAVAIL
    return True


def loopback_host() -> str:
    """For the storage node's way to its daemon. A machine may have no IPv4 at all."""
    return "127.0.0.1" if _is_here("127.0.0.1") else "::1"
