"""Three etcd servers, called over gRPC with mutual TLS. A member is a key under a lease."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import grpc

from bench.harness import Bench, case
from bench.locks import ROUNDS, UNCONTENDED, ms_to_lock
from bench.peers import TIMEOUT_S, time_departures
from sheepgroup.rpc.credentials import SERVER_NAME, Credentials
from sheepgroup.rpc.keys import new_key
from sheepgroup.testing.cluster_host import PATIENCE_S, Ports, Processes

MEMBER = b"member"


class Etcd:
    def __init__(self, address: str, folder: Path) -> None:
        self.address = address
        self.wire: Any = grpc.protos("bench/etcd.proto")
        pem = Credentials.load(folder)
        tls = grpc.ssl_channel_credentials(pem.authorities, pem.private_key, pem.certificate)
        options = [("grpc.ssl_target_name_override", SERVER_NAME), ("grpc.enable_http_proxy", 0)]
        self._channel = grpc.secure_channel(address, tls, options)
        self.close = self._channel.close

    def call(self, method: str, request: Any) -> bytes:
        send = self._channel.unary_unary(method)
        return send(request.SerializeToString(), timeout=PATIENCE_S, wait_for_ready=True)

    def stream(self, method: str, request: Any) -> Any:
        send = self._channel.stream_stream(method)
        return send(iter([request.SerializeToString()]), timeout=PATIENCE_S, wait_for_ready=True)

    def grant(self, ttl_s: int) -> int:
        self.call("/etcdserverpb.Lease/LeaseGrant", self.wire.Grant(ttl=ttl_s, id=os.getpid()))
        return os.getpid()

    @contextmanager
    def lock(self, lease: int) -> Iterator[None]:
        reply = self.call("/v3lockpb.Lock/Lock", self.wire.Lock(name=b"bench", lease=lease))
        yield
        self.call("/v3lockpb.Lock/Unlock", self.wire.Key(key=self.wire.Locked.FromString(reply).key))


@contextmanager
def three_servers(folder: Path) -> Iterator[list[Etcd]]:
    for name, content in Credentials.issue((new_key(),)).files().items():
        (folder / name).write_bytes(content)
    with ExitStack() as stack:
        ports, processes = stack.enter_context(closing(Ports())), stack.enter_context(closing(Processes()))
        peers = {f"e{number}": f"https://127.0.0.1:{ports.reserve()}" for number in range(3)}
        clients = []
        for name, peer_url in peers.items():
            address = f"127.0.0.1:{ports.reserve()}"
            command = (
                f"etcd --name {name} --initial-cluster {','.join(map('='.join, peers.items()))}"
                f" --listen-peer-urls {peer_url} --initial-advertise-peer-urls {peer_url} --peer-auto-tls"
                f" --listen-client-urls https://{address} --advertise-client-urls https://{address}"
                " --cert-file cert.pem --key-file key.pem --trusted-ca-file ca.pem --client-cert-auth"
                " --enable-grpc-gateway=false"
            )
            processes.spawn(command.split(), cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            clients.append(stack.enter_context(closing(Etcd(address, folder))))
        yield clients


@case
def peer_etcd(bench: Bench) -> None:
    """A leased key with watchers, and the Lock service."""
    if not bench.has_program("etcd", "apt-get install etcd-server"):
        return

    def watch() -> Callable[[], None]:
        request = wire.Watch(create=wire.Key(key=MEMBER))
        streams = [client.stream("/etcdserverpb.Watch/Watch", request) for client in clients[1:]]
        for stream in streams:
            next(stream)

        def wait() -> None:
            for stream in streams:
                assert wire.Watched.FromString(next(stream)).events
                stream.cancel()

        return wait

    with bench.folder() as folder, three_servers(folder) as clients:
        wire, lease = clients[0].wire, clients[0].grant(3600)
        time_departures(bench, "etcd", [__name__, clients[0].address, folder], watch)
        # One of the three leads, and is quicker; each takes its turn.
        rounds = bench.size(ROUNDS // 3)
        samples = [ms for client in clients for ms in ms_to_lock(lambda c=client: c.lock(lease), rounds)]
        bench.record(UNCONTENDED, "etcd", samples, "ms", peer=True)


def be_a_member(address: str, folder: str) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    etcd = Etcd(address, Path(folder))
    lease = etcd.wire.Lease(id=etcd.grant(TIMEOUT_S))
    etcd.call("/etcdserverpb.KV/Put", etcd.wire.Put(key=MEMBER, lease=lease.id))
    print(flush=True)
    # etcd's own client renews three times a lease.
    while not signal.sigtimedwait([signal.SIGTERM], TIMEOUT_S / 3):
        next(etcd.stream("/etcdserverpb.Lease/LeaseKeepAlive", lease))
    etcd.call("/etcdserverpb.Lease/LeaseRevoke", lease)


if __name__ == "__main__":
    be_a_member(*sys.argv[1:])
