"""The ZooKeeper logins, ACLs and seals that the cluster keys stand for."""

import hmac
from collections.abc import Sequence
from typing import Any

from kazoo.security import make_acl, make_digest_acl

from sheepgroup_drivers.zookeeper.seal import Sealer

USER = "sheepgroup"

Acl = Sequence[Any]


class Access:
    """A node logs in with all its keys, and opens what it makes to all of them.

    Each member's first key is in every other's list, so all can read each other during a rotation.
    """

    def __init__(self, keys: Sequence[bytes], path: str) -> None:
        # The server sees these passwords, and must learn nothing that opens anything else.
        purpose = f"zookeeper {path}".encode()
        passwords = sorted({hmac.digest(key, purpose, "sha256").hex() for key in keys})
        self.key_ids = [hmac.digest(key, b"zookeeper key id", "sha256")[:6] for key in keys]
        self.logins = [("digest", f"{USER}:{password}") for password in passwords]
        self.full: Acl = [make_digest_acl(USER, password, all=True) for password in passwords]
        self.read_only: Acl = [make_digest_acl(USER, password, read=True) for password in passwords]
        self.shared: Acl = [make_acl("world", "anyone", read=True, create=True, delete=True)]
        """For the znodes above the cluster's path, under which other clusters may live."""
        self.sealer = Sealer(keys, path)
        self._keys = keys

    def goodbye_proofs(self, member: bytes) -> list[str]:
        """One for each key, to end the name of a member's goodbye."""
        return [hmac.digest(key, b"zookeeper goodbye " + member, "sha256")[:16].hex() for key in self._keys]
