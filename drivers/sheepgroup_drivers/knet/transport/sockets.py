"""The UDP socket of one link, and what Linux needs to be told about it."""

import errno
import fcntl
import ipaddress
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress

from sheepgroup.hosts import Endpoint, is_ipv6

# From <linux/in.h>, <linux/in6.h>, <linux/udp.h>, <linux/errqueue.h> and <linux/sockios.h>.
IP_MTU_DISCOVER, IP_RECVERR, IP_FREEBIND = 10, 11, 15
IPV6_MTU_DISCOVER, IPV6_RECVERR = 23, 25
PMTUDISC_PROBE = 3
UDP_SEGMENT, UDP_GRO = 103, 104
ORIGIN_LOCAL = 1
SIOCGIFMTU = 0x8921

EXTENDED_ERROR = struct.Struct("=IB")
SEGMENT_SIZE, GRO_SIZE = struct.Struct("=H"), struct.Struct("=i")
GRO_SPACE = socket.CMSG_SPACE(GRO_SIZE.size)
BUFFER_BYTES = 4 << 20
READ_BYTES = 1 << 16
BURST_BYTES, READ_COST_BYTES = 512 << 10, 1024
"""Reading stops after this much, so that a flood cannot starve acknowledgements and other work."""
SEND_TRIES = 3


class LinkSocket:
    def __init__(
        self, local: Endpoint, on_icmp_error: Callable[[Endpoint, int], None], *, may_be_absent: bool
    ) -> None:
        """`on_icmp_error` takes the destination and the errno of each ICMP error.

        With `may_be_absent`, an interface that lacks the address now is no obstacle.
        """
        self.local = local
        self._on_icmp_error = on_icmp_error
        self.socket = socket.socket(socket.AF_INET6 if is_ipv6(local) else socket.AF_INET, socket.SOCK_DGRAM)
        try:
            self._set_options(may_be_absent)
            self.socket.bind(local)
        except OSError:
            self.socket.close()
            raise

    def send(self, datagrams: Sequence[bytes], destination: Endpoint) -> OSError | None:
        """Several datagrams go as a train. Gives the error, unless it only means that a queue is full."""
        cutting = (
            [(socket.SOL_UDP, UDP_SEGMENT, SEGMENT_SIZE.pack(len(datagrams[0])))] if datagrams[1:] else []
        )
        for _ in range(SEND_TRIES):
            try:
                self.socket.sendmsg(datagrams, cutting, 0, destination)
            except OSError as error:
                # An ICMP error about any earlier datagram fails the next send, whoever that is for.
                if not self.drain_errors():
                    return None if error.errno in (errno.EAGAIN, errno.ENOBUFS) else error
            else:
                break
        return None

    def receive(self) -> list[tuple[Endpoint, int, list[bytes]]]:
        """One burst, as trains: each has its source, its datagram size, and the pieces of its bytes.

        Successive datagrams of one source and size are joined as UDP_GRO would, since a train is decrypted
        faster.
        """
        trains: list[tuple[Endpoint, int, list[bytes]]] = []
        read, total = self.socket.recvmsg, 0
        pieces: list[bytes] = []
        open_source, open_size = None, 0
        try:
            while total < BURST_BYTES:
                data, notes, _, source = read(READ_BYTES, GRO_SPACE)
                size = GRO_SIZE.unpack(notes[0][2])[0] if notes else len(data)
                if size != open_size or source != open_source:
                    pieces = []
                    trains.append((source, size, pieces))
                pieces.append(data)
                open_source, open_size = (None, 0) if notes or not size else (source, size)
                total += len(data) + READ_COST_BYTES
        except OSError as error:
            if not trains or error.errno != errno.EAGAIN:
                self.drain_errors()
        return trains

    def drain_errors(self) -> bool:
        """Empties the error queue, which keeps the socket readable. Returns whether one was from ICMP."""
        from_icmp = False
        while True:
            try:
                _, notes, _, destination = self.socket.recvmsg(0, 256, socket.MSG_ERRQUEUE)
            except BlockingIOError:
                return from_icmp
            for _, _, note in notes:
                number, origin = EXTENDED_ERROR.unpack_from(note)
                if origin != ORIGIN_LOCAL:
                    from_icmp = True
                    self._on_icmp_error(destination, number)

    def largest_interface_mtu(self) -> int:
        """The largest MTU among the interfaces by which this socket might send."""
        host = ipaddress.ip_address(self.local[0])
        sizes = []
        for _, name in socket.if_nameindex():
            if host.is_unspecified or host.is_loopback == (name == "lo"):
                with suppress(OSError):  # It has just been removed.
                    answer = fcntl.ioctl(self.socket, SIOCGIFMTU, struct.pack("16s24x", name.encode()))
                    sizes.append(struct.unpack_from("16xi", answer)[0])
        return max(sizes, default=0)

    def _set_options(self, may_be_absent: bool) -> None:
        # Never fragment, and believe no ICMP about the path's MTU: probes find that.
        if is_ipv6(self.local):
            options = [
                (socket.IPPROTO_IPV6, IPV6_MTU_DISCOVER, PMTUDISC_PROBE),
                (socket.IPPROTO_IPV6, socket.IPV6_DONTFRAG, 1),
                (socket.IPPROTO_IPV6, IPV6_RECVERR, 1),
                (socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1),
            ]
        else:
            options = [
                (socket.IPPROTO_IP, IP_MTU_DISCOVER, PMTUDISC_PROBE),
                (socket.IPPROTO_IP, IP_RECVERR, 1),
            ]
        options += [
            (socket.IPPROTO_IP, IP_FREEBIND, may_be_absent),
            (socket.SOL_SOCKET, socket.SO_RCVBUF, BUFFER_BYTES),
            (socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER_BYTES),
        ]
        for option in options:
            self.socket.setsockopt(*option)
        with suppress(OSError):  # Linux has it from 5.0 on, and it only saves time.
            self.socket.setsockopt(socket.SOL_UDP, UDP_GRO, 1)
        self.socket.setblocking(False)
