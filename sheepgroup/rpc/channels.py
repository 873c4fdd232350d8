"""The calling end: channels, and what a failed call means."""

import asyncio
import os
from functools import partial
from typing import Any, cast
from weakref import WeakSet

import grpc

from sheepgroup import errors
from sheepgroup.hosts import is_loopback, look_up_number
from sheepgroup.rpc.address import split_address
from sheepgroup.rpc.credentials import SERVER_NAME, Credentials
lazy from sheepgroup.rpc.named_channel import NamedChannel

# gRPC's own resolver knows only DNS and /etc/hosts, and not the other sources in nsswitch.conf. It reads this
# variable once, at the first channel or server of the process, and has no other way to choose.
os.putenv("GRPC_DNS_RESOLVER", "native")

STATUS_CODES: dict[type[errors.SheepgroupError], grpc.StatusCode] = {
    errors.InvalidInput: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.WrongState: grpc.StatusCode.FAILED_PRECONDITION,
    errors.TimedOut: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.LockLost: grpc.StatusCode.ABORTED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.Denied: grpc.StatusCode.PERMISSION_DENIED,
    errors.LimitReached: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Damaged: grpc.StatusCode.DATA_LOSS,
    errors.SheepgroupError: grpc.StatusCode.UNKNOWN,
}
OWN_ERROR = "sheepgroup-error"
"""Trailing metadata on a failure whose text is ours, and not gRPC's."""

_BROKEN_WRITE = "Internal error from Core"
"""What grpc.aio puts in place of a stream's true status, when that stream ends during a write."""

KEEPALIVE_OPTIONS = (
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_OPTIONS = (
    # Replies come only from trusted nodes, and a lock with many waiters can make a very large one.
    ("grpc.max_receive_message_length", -1),
    ("grpc.ssl_target_name_override", SERVER_NAME),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    # A shared pool would hand a new channel the backoff of an old one.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # By default a host name that has moved is not looked up again for 30 s.
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
)
_sharing_loops: WeakSet[asyncio.AbstractEventLoop] = WeakSet()


def open_channel(address: str, credentials: Credentials, *, keepalive: bool = True) -> grpc.aio.Channel:
    host, _ = split_address(address)
    _share_the_poller(asyncio.get_running_loop())
    tls = grpc.ssl_channel_credentials(
        credentials.authorities, credentials.private_key, credentials.certificate
    )
    options = (*_OPTIONS, *(KEEPALIVE_OPTIONS if keepalive else ()))
    connect = partial(grpc.aio.secure_channel, f"dns:///{address}", tls, options)
    if look_up_number(host, 0) or is_loopback(host):
        return connect()
    return cast(grpc.aio.Channel, NamedChannel(host, connect))


def _share_the_poller(loop: asyncio.AbstractEventLoop) -> None:
    """All event loops of a process read gRPC's one poller, and pass on each other's completions.

    A loop may find that another was quicker, or that a cancelled call's loop has closed. Nothing is lost
    either way, but gRPC raises, and offers no way to wait for a cancelled call's last completion.
    """
    if loop in _sharing_loops:
        return
    _sharing_loops.add(loop)
    handle = loop.get_exception_handler() or type(loop).default_exception_handler

    def handle_others(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        in_poller = "PollerCompletionQueue._handle_events" in context["message"]
        if not (in_poller and isinstance(context.get("exception"), RuntimeError | OSError)):
            handle(loop, context)

    loop.set_exception_handler(handle_others)


def explain(error: grpc.aio.AioRpcError, address: str) -> errors.SheepgroupError:
    """The error that the server raised, or a sentence on why the call did not reach it."""
    code, details = error.code(), error.details() or ""
    if any(key == OWN_ERROR for key, _ in tuple(error.trailing_metadata() or ())):
        return next(kind for kind, its_code in STATUS_CODES.items() if its_code == code)(details)
    if "CERTIFICATE_VERIFY_FAILED" in details:
        return errors.Denied(f"The node at {address} has another cluster key; check SHEEPGROUP_KEY_FILE.")
    if "Connection refused" in details:
        return errors.Unavailable(f"No node listens at {address}; start one, or name another with --node.")
    if "errors resolving" in details:
        return errors.Unavailable(
            f"Cannot reach the node at {address}: the name {split_address(address)[0]} does not resolve."
        )
    if details == _BROKEN_WRITE:
        return errors.Unavailable(f"The connection to the node at {address} broke.")
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return errors.TimedOut(f"The node at {address} did not answer in time.")
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return errors.Unavailable(f"Cannot reach the node at {address}: {details.rpartition('error: ')[2]}.")
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return errors.LimitReached(f"The node at {address} refused the call: {details}.")
    return errors.SheepgroupError(f"The call to {address} failed with {code.name}: {details}.")
