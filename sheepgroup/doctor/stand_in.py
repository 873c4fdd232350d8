"""Listens on the ports of a node that has not started, so that peers can try the way to it."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any

import grpc

from sheepgroup.daemon.addresses import Addresses
from sheepgroup.daemon.diagnostics_service import DiagnosticsService
from sheepgroup.errors import SheepgroupError
from sheepgroup.hosts import Endpoint, is_ipv6, is_wildcard, look_up
from sheepgroup.rpc.address import check_free, split_address
from sheepgroup.rpc.channels import OWN_ERROR
from sheepgroup.rpc.credentials import Credentials
from sheepgroup.rpc.diagnostics_pb2_grpc import add_DiagnosticsServicer_to_server
from sheepgroup.rpc.keys import derive
from sheepgroup.rpc.server import Context, make_server, stop_server
from sheepgroup.udp_echo import answer_echo

_NOT_STARTED = "The node has not started; `sheepgroup doctor` is listening on its ports."


class _NotStarted(grpc.GenericRpcHandler):
    """Fails all other calls as UNAVAILABLE, so that clients go on waiting for the node."""

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        async def refuse(requests: object, context: Context) -> None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, _NOT_STARTED, ((OWN_ERROR, "1"),))

        return grpc.stream_stream_rpc_method_handler(refuse)


class _Echo(asyncio.DatagramProtocol):
    def __init__(self, keys: Sequence[bytes]) -> None:
        self._keys = [derive(key, "driver") for key in keys]

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def datagram_received(self, data: bytes, source: Endpoint) -> None:
        if reply := answer_echo(self._keys, data):
            self._transport.sendto(reply, source)


async def stand_in(
    resources: AsyncExitStack, addresses: Addresses, service: DiagnosticsService, keys: tuple[bytes, ...]
) -> list[str]:
    """Listens until `resources` is closed. Returns a sentence for each port that it cannot have."""
    errors, credentials = [], Credentials.issue(keys)
    for listener in filter(None, (addresses.daemon, addresses.store)):
        try:
            server, _ = make_server(listener.address, credentials)
        except SheepgroupError as error:
            errors.append(str(error))
            continue
        if listener is addresses.daemon:
            add_DiagnosticsServicer_to_server(service, server)
        server.add_generic_rpc_handlers([_NotStarted()])
        await server.start()
        resources.push_async_callback(stop_server, server, 0)
    if metrics := addresses.metrics:
        try:
            check_free(metrics.host, metrics.port)
        except OSError as error:
            errors.append(f"Cannot listen on {metrics.address}: {error.strerror}.")
    links = service.describe().udp_addresses
    for number, address in enumerate(links):
        try:
            local = await _local_endpoint(address, addresses.daemon.host if number == 0 else "", len(links))
            udp, _ = await asyncio.get_running_loop().create_datagram_endpoint(
                lambda: _Echo(keys), local_addr=local[:2]
            )
            resources.callback(udp.close)
        except OSError as error:
            errors.append(
                f"Cannot listen on UDP at {address}: {error.strerror or 'no answer to the lookup'}."
            )
    return errors


async def _local_endpoint(address: str, listen_host: str, links: int) -> Endpoint:
    """Where knet binds a link: a wildcard counts only if there is one link."""
    host, port = split_address(address)
    if listen_host and not is_wildcard(listen_host):
        host = listen_host
    endpoint, *_ = await asyncio.wait_for(look_up(host, port), 2)
    if links == 1 and listen_host and is_wildcard(listen_host):
        return ("::" if is_ipv6(endpoint) else "0.0.0.0", port)
    return endpoint
