"""Encrypts handshake and session packets with AES-GCM, and rejects replays."""

from collections.abc import Callable, Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from sheepgroup_drivers.cipher import derive_cipher
from sheepgroup_drivers.knet.transport.events import PeerId
from sheepgroup_drivers.knet.transport.wire import (
    DATA,
    GREETING_HEADER,
    GREETINGS,
    HEADER,
    MAGIC,
    NONCE,
    OVERHEAD_BYTES,
    VERSION,
    Greeting,
)

Entropy = Callable[[int], bytes]
"""Returns the given number of random bytes."""

REPLAY_WINDOW = 4096
RECENT_NONCES = 64


def _cipher(key: bytes, *purpose: bytes) -> AESGCM:
    return derive_cipher(key, b"knet ", *purpose)


class ReplayWindow:
    """Accepts each packet number once, and none that is more than `REPLAY_WINDOW` behind the newest."""

    __slots__ = ("_missing", "expected")

    def __init__(self) -> None:
        self.expected = 0
        self._missing = 0
        """Bit N is set if the number `expected - 1 - N` has not been seen."""

    def admit(self, number: int, count: int = 1) -> bool:
        """Whether the number is new. `count` accepts several in a row, all above any seen so far."""
        skipped = number - self.expected
        if skipped >= 0:
            self.expected = number + count
            if skipped or self._missing:
                skipped = min(skipped, REPLAY_WINDOW)
                missing = (self._missing << skipped | (1 << skipped) - 1) << count
                self._missing = missing & (1 << REPLAY_WINDOW) - 1
            return True
        age = -1 - skipped
        if not self._missing >> age & 1:
            return False
        self._missing ^= 1 << age
        return True


class Session:
    """Each direction has a key that no other session has, and packet numbers that never repeat under it.

    A virtual machine that is cloned with its memory would reuse both key and number. The random salt in
    each nonce keeps the clones' nonces distinct, and lets the receiver detect them before it mixes their
    streams.
    """

    __slots__ = (
        "_decrypt",
        "_encrypt",
        "_entropy",
        "_recent",
        "_window",
        "forked",
        "next_number",
        "remote_token",
    )

    def __init__(self, sending: AESGCM, receiving: AESGCM, remote_token: int, entropy: Entropy) -> None:
        self.remote_token = remote_token
        self.next_number = 0
        self.forked = False
        """Whether two different packets came with one number, which means that the peer was cloned."""
        self._recent = [(-1, b"")] * RECENT_NONCES
        self._encrypt = sending.encrypt
        self._decrypt = receiving.decrypt
        self._entropy = entropy
        self._window = ReplayWindow()

    def seal(self, kind: int, link: int, body: bytes, value: int = 0) -> bytes:
        head = HEADER.pack(kind + link, self.remote_token, self.next_number, self._entropy(4), value)
        self.next_number += 1
        return head + self._encrypt(head[NONCE], body, head)

    def seal_data(self, link: int, offset: int, data: bytes, chunk_bytes: int) -> list[bytes]:
        pack, encrypt, nonce = HEADER.pack, self._encrypt, NONCE
        kind, token, salt = DATA + link, self.remote_token, self._entropy(4)
        packets = []
        for number, start in enumerate(range(0, len(data), chunk_bytes), self.next_number):
            head = pack(kind, token, number, salt, offset + start)
            packets.append(head + encrypt(head[nonce], data[start : start + chunk_bytes], head))
        self.next_number += len(packets)
        return packets

    def open(self, link: int, packet: bytes) -> tuple[int, int, int, bytes] | None:
        """The kind, number, value and body of a packet that is authentic and new."""
        if len(packet) < OVERHEAD_BYTES:
            return None
        head = packet[: HEADER.size]
        first, _, number, salt, value = HEADER.unpack(head)
        if first & 7 != link:
            return None
        try:
            body = self._decrypt(head[NONCE], packet[HEADER.size :], head)
        except InvalidTag:
            return None
        if self._window.admit(number):
            self._recent[number % RECENT_NONCES] = number, salt
            return first - link, number, value, body
        known_number, known_salt = self._recent[number % RECENT_NONCES]
        self.forked |= number == known_number and salt != known_salt
        return None

    def open_run(self, link: int, train: bytes, start: int, size: int) -> tuple[int, int, list[bytes]]:
        """Opens, from `start`, as many DATA packets of `size` bytes as are new and follow each other.

        Gives the number and the offset of the first, and the bodies. It is `open` for bulk data, which
        spends most of the transport's time here.
        """
        unpack, decrypt, nonce, head_bytes = HEADER.unpack, self._decrypt, NONCE, HEADER.size
        bodies: list[bytes] = []
        last = len(train) - OVERHEAD_BYTES
        if start > last or size <= OVERHEAD_BYTES:
            return 0, 0, bodies
        _, _, first_number, _, first_offset = HEADER.unpack_from(train, start)
        if first_number < self._window.expected:
            return 0, 0, bodies
        kind, number, offset, step = DATA + link, first_number, first_offset, size - OVERHEAD_BYTES
        try:
            for at in range(start, last + 1, size):
                head = train[at : at + head_bytes]
                its_kind, _, its_number, _, its_offset = unpack(head)
                if its_number != number or its_offset != offset or its_kind != kind:
                    break
                bodies.append(decrypt(head[nonce], train[at + head_bytes : at + size], head))
                number += 1
                offset += step
        except InvalidTag:
            pass
        if bodies:
            self._window.admit(first_number, len(bodies))
            _, _, number, salt, _ = HEADER.unpack_from(train, start + (len(bodies) - 1) * size)
            self._recent[number % RECENT_NONCES] = number, salt
        return first_number, first_offset, bodies


class Keyring:
    """We seal under our first key, and open under whichever of our keys the sender used."""

    def __init__(self, own: PeerId, keys: Sequence[bytes], entropy: Entropy) -> None:
        self._own = own
        self._keys = keys
        self._entropy = entropy
        self._greeting_cipher = _cipher(keys[0], b"greeting", own)

    def seal_greeting(self, greeting: Greeting) -> bytes:
        nonce = self._entropy(12)
        head = GREETING_HEADER.pack(MAGIC, VERSION, self._own, nonce)
        return head + self._greeting_cipher.encrypt(nonce, GREETINGS.encode(greeting), head)

    def open_greeting(self, datagram: bytes) -> tuple[PeerId, bytes, Greeting] | None:
        """The sender, its key and what it says; None if it has none of our keys. May raise `DecodeError`."""
        head, sealed = datagram[: GREETING_HEADER.size], datagram[GREETING_HEADER.size :]
        _, _, sender, nonce = GREETING_HEADER.unpack(head)
        for key in self._keys:
            try:
                plain = _cipher(key, b"greeting", sender).decrypt(nonce, sealed, head)
            except InvalidTag:
                continue
            return sender, key, GREETINGS.decode(plain)
        return None

    def session(self, token: int, peer: PeerId, peer_token: int, peer_key: bytes) -> Session:
        ours, theirs = self._own + token.to_bytes(4), peer + peer_token.to_bytes(4)
        sending = _cipher(self._keys[0], b"session", ours, theirs)
        return Session(sending, _cipher(peer_key, b"session", theirs, ours), peer_token, self._entropy)
