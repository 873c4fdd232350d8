"""The answering end: a server with mutual TLS, on which every call checks its caller's certificate."""

import asyncio
import functools
import math
import resource
import socket
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from weakref import WeakSet

import grpc

from sheepgroup.errors import Denied, SheepgroupError
from sheepgroup.hosts import is_wildcard
from sheepgroup.limits import MAX_RPC_BYTES, MAX_STREAMS_PER_CONNECTION, fit_text
from sheepgroup.rpc.address import check_free, join_address, split_address
from sheepgroup.rpc.channels import KEEPALIVE_OPTIONS, OWN_ERROR, STATUS_CODES
from sheepgroup.rpc.credentials import Credentials, Role, expired, expiry_of

Context = grpc.aio.ServicerContext[Any, Any]
Handler = Callable[..., Any]

_MAX_ERROR_BYTES = 2400  # The text travels in a header, of 8 KiB at most, where a byte may take three.
_MAX_QUEUED_CALLS = 16 * MAX_STREAMS_PER_CONNECTION
_CLOCK_CHECK_S = 1.0  # Timers do not follow the wall clock when it is set, or the machine is suspended.
_NO_KEEPALIVE = (("grpc.keepalive_time_ms", 2**31 - 1),)  # A server's default is two hours; this is never.
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Or two daemons would share a port in silence.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.max_concurrent_streams", MAX_STREAMS_PER_CONNECTION),
    ("grpc.max_receive_message_length", MAX_RPC_BYTES),
    # By default gRPC begins to drop calls at random when 1,000 wait for the event loop.
    ("grpc.server.max_pending_requests", _MAX_QUEUED_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", _MAX_QUEUED_CALLS),
)
_calls: WeakSet[asyncio.Task[Any]] = WeakSet()


def allow_many_clients() -> None:
    """Each client takes a descriptor, and the usual soft limit is below the documented number of clients."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def make_server(
    address: str, credentials: Credentials, *, keepalive: bool = True
) -> tuple[grpc.aio.Server, int]:
    """A server that is bound but not started, and its port."""
    host, port = split_address(address)
    server = grpc.aio.server(options=(*_OPTIONS, *(KEEPALIVE_OPTIONS if keepalive else _NO_KEEPALIVE)))
    tls = grpc.ssl_server_credentials(
        [(credentials.private_key, credentials.certificate)],
        credentials.authorities,
        require_client_auth=True,
    )
    try:
        # gRPC does not say why it cannot bind, so ask the kernel first.
        free_port = check_free(host, port)
        if is_wildcard(host) and ":" not in host:
            with _ipv6_taken(free_port):
                return server, server.add_secure_port(join_address(host, free_port), tls)
        return server, server.add_secure_port(address, tls)
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or "Address already in use"
        raise SheepgroupError(f"Cannot listen on {address}: {cause}.") from None


@contextmanager
def _ipv6_taken(port: int) -> Iterator[None]:
    """Given 0.0.0.0, gRPC listens on [::] for both IPv4 and IPv6. Only if that fails does it do as told."""
    with ExitStack() as stack:
        with suppress(OSError):  # There is no IPv6, or another process has the port; gRPC will fail too.
            stack.enter_context(socket.create_server(("::", port), family=socket.AF_INET6))
        yield


async def stop_server(server: grpc.aio.Server, grace_s: float) -> None:
    """Also lets the cancelled calls unwind, or gRPC logs a traceback for each when the loop ends."""
    await server.stop(grace_s)
    if calls := [call for call in _calls if call.get_loop() is asyncio.get_running_loop()]:
        await asyncio.wait(calls, timeout=1)


def _caller(context: Context) -> tuple[Role, float]:
    """The role in the caller's certificate, and its expiry."""
    peer = context.auth_context()
    (name,), (certificate,) = peer["x509_common_name"], peer["x509_pem_cert"]
    return Role[name.decode().upper()], expiry_of(certificate)


def caller_role(context: Context) -> Role:
    return _caller(context)[0]


async def _until_expiry[T](expiry: float, call: Callable[[], Awaitable[T]]) -> T:
    """TLS checks a certificate only when the connection is made, so this refuses or cancels later calls."""
    if (left_s := expiry - time.time()) <= 0:
        raise expired(expiry)
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def check() -> None:
        nonlocal timer
        if (left_s := expiry - time.time()) > 0:
            timer = loop.call_later(min(left_s, _CLOCK_CHECK_S), check)
        else:
            limit.reschedule(loop.time())

    timer = loop.call_later(min(left_s, _CLOCK_CHECK_S), check)
    try:
        async with asyncio.timeout(None) as limit:
            return await call()
    except TimeoutError:
        if limit.expired():
            raise expired(expiry) from None
        raise
    finally:
        timer.cancel()


def requires(role: Role) -> Callable[[Handler], Handler]:
    """Guards a servicer's coroutine, and turns its `SheepgroupError` into a status.

    A streaming handler is a coroutine too, and answers with `context.write`.
    """

    def guard(handler: Handler) -> Handler:
        @functools.wraps(handler)
        async def guarded(servicer: object, request: object, context: Context) -> Any:
            if call := asyncio.current_task():
                _calls.add(call)
            try:
                held, expiry = _caller(context)
                if held < role:
                    raise Denied(
                        f"This call needs the role {role.name.lower()}, "
                        f"and the certificate is for {held.name.lower()}."
                    )
                if expiry == math.inf:
                    return await handler(servicer, request, context)
                return await _until_expiry(expiry, lambda: handler(servicer, request, context))
            except SheepgroupError as error:
                code = next(code for kind, code in STATUS_CODES.items() if isinstance(error, kind))
                text = fit_text(str(error), _MAX_ERROR_BYTES)
                await context.abort(code, text, ((OWN_ERROR, "1"),))

        guarded.role = role  # type: ignore[attr-defined]
        return guarded

    return guard
