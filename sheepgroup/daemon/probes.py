"""Tries one port. The doctor does so towards a peer, and the peer's daemon the same way back."""

import asyncio
import errno
import os
import socket
from collections.abc import Callable
from contextlib import suppress

from sheepgroup.hosts import Endpoint, is_ipv6, look_up
from sheepgroup.rpc.address import split_address
from sheepgroup.rpc.diagnostics_pb2 import Probe, Target
from sheepgroup.udp_echo import NONCE_BYTES, echo_reply, echo_request

ANSWER_S = 2.5
"""For the lookup and the first answer together. TCP repeats a lost SYN after one second."""
MTU_SEARCH_S = 2.0
_RESEND_S = 0.25
_COPIES = 3
"""Of each large request, so that one lost packet is not taken for a smaller MTU."""
_MAX_MTU = 65_520

# From <linux/in.h> and <linux/in6.h>.
_IP_MTU_DISCOVER, _IP_MTU = 10, 14
_IPV6_MTU_DISCOVER, _IPV6_MTU = 23, 24
_PMTUDISC_PROBE = 3


async def probe(target: Target, key: bytes, allowed: Callable[[str], bool] = lambda _: True) -> Probe:
    """`key` is the driver's. Only the numeric hosts that are `allowed` are dialled."""
    result = Probe(target=target, outcome=Probe.OUTCOME_UNRESOLVED, detail="the name server does not answer")
    try:
        async with asyncio.timeout(ANSWER_S) as limit:
            found = await look_up(*split_address(target.address))
            if not (endpoints := [endpoint for endpoint in found if allowed(endpoint[0])]):
                return Probe(target=target, outcome=Probe.OUTCOME_NOT_ALLOWED)
            result.outcome, result.detail = Probe.OUTCOME_UNREACHABLE, "no answer"
            endpoint = await _first_to_answer(endpoints, key if target.udp else None)
            limit.reschedule(None)
    except TimeoutError:
        return result
    except ConnectionRefusedError:
        return Probe(target=target, outcome=Probe.OUTCOME_REFUSED, detail="connection refused")
    except OSError as error:
        words = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        result.detail = str(words).lower()
        return result
    result = Probe(target=target, outcome=Probe.OUTCOME_OPEN)
    if target.udp:
        with suppress(OSError):  # Also a timeout. The MTU then stays 0.
            async with asyncio.timeout(MTU_SEARCH_S):
                result.path_mtu = await _path_mtu(endpoint, key)
            # Read after the search, since a router's ICMP may have taught the kernel meanwhile.
            result.route_mtu = _route_mtu(endpoint)
    return result


async def _first_to_answer(endpoints: list[Endpoint], udp_key: bytes | None) -> Endpoint:
    """A name may have several addresses, and one that works is enough. Raises the first one's error."""

    async def dial(endpoint: Endpoint) -> Endpoint:
        if udp_key is None:
            with _socket(endpoint, socket.SOCK_STREAM) as tcp:
                await asyncio.get_running_loop().sock_connect(tcp, endpoint)
        else:
            await _arrives(endpoint, udp_key, 0)
        return endpoint

    dials = [asyncio.create_task(dial(endpoint)) for endpoint in endpoints]
    try:
        for finished in asyncio.as_completed(dials):
            with suppress(OSError):
                return await finished
        return dials[0].result()
    finally:
        for each in dials:
            each.cancel()
        await asyncio.gather(*dials, return_exceptions=True)


async def _path_mtu(endpoint: Endpoint, key: bytes) -> int:
    header_bytes = 48 if is_ipv6(endpoint) else 28
    passes, fails = 0, _route_mtu(endpoint) + 1
    size = fails - 1
    while size > passes:
        if await _arrives(endpoint, key, size - header_bytes):
            passes = size
        else:
            fails = size
        size = (passes + fails) // 2
    return passes


async def _arrives(endpoint: Endpoint, key: bytes, size: int) -> bool:
    """Whether a datagram of this size arrives. It waits until a small one that follows it is answered.

    So a size is never judged by a timeout. The socket is not connected, since a host with several addresses
    may answer from another.
    """
    large, small = os.urandom(NONCE_BYTES), os.urandom(NONCE_BYTES)
    with _socket(endpoint, socket.SOCK_DGRAM) as udp:
        if is_ipv6(endpoint):
            udp.setsockopt(socket.IPPROTO_IPV6, _IPV6_MTU_DISCOVER, _PMTUDISC_PROBE)
            udp.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_DONTFRAG, 1)
        else:
            udp.setsockopt(socket.IPPROTO_IP, _IP_MTU_DISCOVER, _PMTUDISC_PROBE)
        while True:
            with suppress(OSError):  # Too large for the interface, or for a rule on the way out.
                for _ in range(_COPIES if size else 0):
                    udp.sendto(echo_request(key, large, size), endpoint)
            try:
                udp.sendto(echo_request(key, small), endpoint)
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.ENOBUFS):
                    raise
            with suppress(TimeoutError):
                async with asyncio.timeout(_RESEND_S):
                    while True:
                        reply = await asyncio.get_running_loop().sock_recv(udp, 64)
                        if reply in (echo_reply(large), echo_reply(small)):
                            return reply == echo_reply(large)


def _route_mtu(endpoint: Endpoint) -> int:
    option = (socket.IPPROTO_IPV6, _IPV6_MTU) if is_ipv6(endpoint) else (socket.IPPROTO_IP, _IP_MTU)
    with _socket(endpoint, socket.SOCK_DGRAM) as udp:
        udp.connect(endpoint)
        return min(udp.getsockopt(*option), _MAX_MTU)


def _socket(endpoint: Endpoint, kind: int) -> socket.socket:
    made = socket.socket(socket.AF_INET6 if is_ipv6(endpoint) else socket.AF_INET, kind)
    made.setblocking(False)
    return made
