"""The ZooKeeper logins, ACLs and encryption that are derived from the cluster keys."""

import hmac
from collections.abc import Sequence
from typing import Any

from kazoo.security import make_acl, make_digest_acl

from sheepgroup_drivers.zookeeper.seal import Sealer

USER = "sheepgroup"

Acl = Sequence[Any]


class Access:
    """A node logs in with each of its keys, and grants each of them access to the znodes that it creates.

    Each member's first key is in every other's list, so all can read each other during a rotation.
    """

    def __init__(self, keys: Sequence[bytes], path: str) -> None:
        # The server sees these passwords, so they are one-way hashes that are valid for this path only.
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

    def goodbye_macs(self, member: bytes) -> list[str]:
        """A MAC of the member under each key. One of them ends the name of its goodbye znode."""
        return [hmac.digest(key, b"zookeeper goodbye " + member, "sha256")[:16].hex() for key in self._keys]
